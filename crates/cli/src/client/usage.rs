//! Puts a mistake in the flags on one line, with the corrected command where an older guide explains it.

use super::output::joined;

/// `arguments` are those after the program's name, which `root` refused with `error`.
pub(crate) fn explain(root: &clap::Command, arguments: &[String], error: &clap::Error) -> String {
    // A corrected command would repeat the secret.
    let has_secret =
        arguments.iter().any(|word| ["password=", "ssl.keystore.key"].iter().any(|sign| word.contains(sign)));
    if let Some((reasons, corrected)) = correct(root, arguments).filter(|_| !has_secret) {
        let command = joined(corrected.iter().map(|word| quoted(word)), " ");
        return format!("{}; run: {} {command}", reasons.join(", and "), root.get_name());
    }
    let text = error.render().to_string();
    let paragraphs = text.trim_start_matches("error: ").split("\n\n");
    let paragraphs =
        paragraphs.take_while(|text| !text.starts_with("Usage:") && !text.starts_with("For more"));
    joined(paragraphs.map(|text| joined(text.lines().map(str::trim), " ")), "; ")
}

fn correct(root: &clap::Command, arguments: &[String]) -> Option<(Vec<&'static str>, Vec<String>)> {
    let (name, rest) = arguments.split_first()?;
    let command = root.find_subcommand(name)?;
    let has = |flag| rest.iter().any(|word| word.split('=').next() == Some(flag));
    // A flag that we do not know may take a value too.
    let is_switch = |flag: &str| {
        let mut switches = command.get_arguments().filter(|known| !known.get_action().takes_values());
        switches.any(|known| known.get_long() == flag.strip_prefix("--"))
    };
    let mut lacks_topic = !["groups", "cluster", "users", "acls"].contains(&name.as_str())
        && !has("--topic")
        && !has("--include");
    let mut reasons = Vec::new();
    let mut corrected = vec![name.clone()];
    let mut words = rest.iter().peekable();
    while let Some(word) = words.next() {
        if !word.starts_with('-') {
            if std::mem::take(&mut lacks_topic) {
                reasons.push("a topic's name needs --topic before it");
                corrected.push("--topic".to_owned());
            }
            corrected.push(word.clone());
            continue;
        }
        let (flag, attached) =
            word.split_once('=').map_or((word.as_str(), None), |(flag, value)| (flag, Some(value)));
        let next = words.next_if(|next| attached.is_none() && !is_switch(flag) && !next.starts_with("--"));
        let value = attached.or(next.map(String::as_str)).unwrap_or("localhost:9092");
        let servers = match flag {
            "--zookeeper" => {
                reasons.push("--zookeeper is not supported, as there is no ZooKeeper");
                if is_local(value) || has("--bootstrap-server") {
                    "localhost:9092".to_owned()
                } else {
                    reasons.push("BROKER stands for a broker's host");
                    "BROKER:9092".to_owned()
                }
            }
            "--broker-list" => {
                reasons.push("--broker-list is now --bootstrap-server");
                value.to_owned()
            }
            _ => {
                corrected.extend([word].into_iter().chain(next).cloned());
                continue;
            }
        };
        if !has("--bootstrap-server") {
            corrected.extend(["--bootstrap-server".to_owned(), servers]);
        }
    }
    (!reasons.is_empty()).then_some((reasons, corrected))
}

/// Whether a ZooKeeper connection string names this machine, as a tutorial's does. Any other says nothing of where the
/// brokers are.
fn is_local(zookeeper: &str) -> bool {
    matches!(zookeeper.split([':', '/', ',']).next(), Some("localhost" | "127.0.0.1"))
}

fn quoted(word: &str) -> String {
    if !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_=:,./@+%".contains(c)) {
        word.to_owned()
    } else if word.contains(|c: char| c.is_ascii_control()) {
        // The message must stay on one line, and hold no raw tab.
        let escaped = word.chars().map(|c| match c {
            '\\' | '\'' => format!("\\{c}"),
            _ if c.is_ascii_control() => format!("\\x{:02x}", c as u8),
            _ => c.to_string(),
        });
        format!("$'{}'", joined(escaped, ""))
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    fn refusal(line: &str) -> String {
        let root = crate::Command::command();
        let words = line.split(' ').map(str::to_owned).collect::<Vec<_>>();
        let error = root.clone().try_get_matches_from(["anabranch"].into_iter().chain(line.split(' ')));
        explain(&root, &words, &error.unwrap_err())
    }

    #[test]
    fn an_old_command_is_corrected() {
        for (old, new) in [
            ("topics --zookeeper zk:2181/kafka --list", "topics --bootstrap-server BROKER:9092 --list"),
            (
                "topics --zookeeper 127.0.0.1:2181/kafka --list",
                "topics --bootstrap-server localhost:9092 --list",
            ),
            (
                "topics --list --zookeeper=a:2181 --bootstrap-server b:1",
                "topics --list --bootstrap-server b:1",
            ),
            ("topics --create news --partitions 2", "topics --create --topic news --partitions 2"),
            ("produce --broker-list h:1 news", "produce --bootstrap-server h:1 --topic news"),
            ("consume news --property key.separator=|", "consume --topic news --property 'key.separator=|'"),
        ] {
            assert!(refusal(old).ends_with(&format!("; run: anabranch {new}")), "{}", refusal(old));
        }
    }

    #[test]
    fn any_other_mistake_is_named_on_one_line() {
        let message = refusal("consume --formatter some.Class");
        assert!(
            message.starts_with("unexpected argument '--formatter'") && !message.contains('\n'),
            "{message}"
        );
        assert!(refusal("produce --sync").ends_with("not provided: --topic <TOPIC>"));
    }

    #[test]
    fn words_are_quoted_for_a_shell() {
        assert_eq!(["", "it's", "a\t'"].map(quoted), ["''", r"'it'\''s'", r"$'a\x09\''"]);
    }
}
