"""Drives kcat, with one process for each consumer and each send. It writes only keys and values of plain text."""

import itertools
import json
import re
import signal
import subprocess
import sys
import threading
from typing import IO

from lines import Answer, Properties, Record, emit, serve

KCAT = sys.argv[1]
REBALANCE = re.compile(r"% Group \S+ rebalanced.*?(assign|revoke)")

consumers: list[subprocess.Popen[bytes]] = []


def command(properties: Properties) -> list[str]:
    flags = (word for name, value in properties.items() for word in ("-X", f"{name}={value}"))
    return [KCAT, "-b", properties["bootstrap.servers"], *flags]


class Producer:
    def __init__(self, properties: Properties) -> None:
        self.command = command(properties)

    def send(self, topic: str, *records: str) -> None:
        # Sorting is stable, so each partition keeps its order.
        parsed = sorted((Record.parse(record) for record in records), key=lambda r: r.partition or 0)
        for partition, batch in itertools.groupby(parsed, lambda r: r.partition):
            text = b"".join((r.key or b"") + b"\t" + (r.value or b"") + b"\n" for r in batch)
            flags = ["-P", "-Z", "-K", "\t", "-t", topic, "-p", str(-1 if partition is None else partition)]
            subprocess.run(self.command + flags, input=text, stdout=sys.stderr, check=True)

    def close(self) -> None:
        pass


class Consumer:
    def __init__(self, name: str, properties: Properties, topic: str, partition: int | None) -> None:
        self.name = name
        if partition is None:
            source = ["-G", properties["group.id"], topic]
        else:
            source = [
                "-C",
                "-t",
                topic,
                "-p",
                str(partition),
                "-o",
                "stored" if "group.id" in properties else "beginning",
            ]
        self.process = subprocess.Popen(
            [*command(properties), "-u", "-J", *source],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        consumers.append(self.process)
        threading.Thread(target=self.read_records, args=[self.process.stdout]).start()
        threading.Thread(target=self.read_notes, args=[self.process.stderr]).start()

    def read_records(self, output: IO[bytes]) -> None:
        # kcat puts any byte in a JSON string as it is. Latin-1 carries each through.
        def raw(text: str | None) -> bytes | None:
            return None if text is None else text.encode("latin-1")

        for line in output:
            found = json.loads(line.decode("latin-1"))
            flat = found.get("headers", [])
            headers = [(name, raw(value)) for name, value in zip(flat[::2], flat[1::2], strict=True)]
            record = Record(
                found["partition"], found["ts"], raw(found["key"]), raw(found["payload"]), headers
            )
            emit("record", self.name, found["offset"], record)

    def read_notes(self, output: IO[bytes]) -> None:
        for line in map(bytes.decode, output):
            sys.stderr.write(line)
            if rebalance := REBALANCE.match(line):
                event = "assigned" if rebalance[1] == "assign" else "revoked"
                emit(event, self.name, *re.findall(r" \[(\d+)\]", line))
            elif line.startswith("% ERROR"):
                emit("failed", self.name, line)

    def close(self) -> None:
        self.process.send_signal(signal.SIGTERM)
        if status := self.process.wait():
            raise subprocess.CalledProcessError(status, self.process.args)


class Admin:
    def __init__(self, properties: Properties) -> None:
        self.command = command(properties)

    def topics(self) -> Answer:
        listing = json.loads(subprocess.check_output([*self.command, "-L", "-J"]))
        return [topic["topic"] for topic in listing["topics"]]


def kill_consumers() -> None:
    for process in consumers:
        process.kill()


serve(Producer, Consumer, Admin, kill_consumers)
