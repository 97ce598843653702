//! What long lists share: searching, sorting by a column, and pages.

use std::cmp::Reverse;
use std::ops::Range;

use askama::Template;

use crate::format;
use crate::page::{Failure, invalid};
use crate::params::{Link, Params};

/// The text in a list's search box, which matches in any case.
pub(crate) struct Search(String);

impl Search {
    pub(crate) fn of(params: &Params) -> Self {
        Self(params.text("search").trim().to_lowercase())
    }

    pub(crate) fn matches(&self, text: &str) -> bool {
        text.to_lowercase().contains(&self.0)
    }
}

/// A row's place by one column. Names go up, and figures go down, with those that are unknown last.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Key {
    Name(String, i32),
    Figure(Reverse<Option<i64>>),
}

impl Key {
    pub(crate) fn name(name: impl Into<String>) -> Self {
        Self::Name(name.into(), 0)
    }

    pub(crate) fn figure(figure: impl Into<Option<i64>>) -> Self {
        Self::Figure(Reverse(figure.into()))
    }
}

/// A column's name in the field `sort`, and its key.
pub(crate) type Column<T> = (&'static str, fn(&T) -> Key);

/// The order of a list, and the links that change it. A minus before a column's name reverses it.
pub(crate) struct Sorting {
    columns: Vec<&'static str>,
    chosen: String,
    link: Link,
}

#[derive(Template)]
#[template(path = "column.html")]
pub(crate) struct ColumnHeading<'a> {
    title: &'a str,
    class: &'a str,
    link: Option<Link>,
    /// A value of `aria-sort`, if the list is sorted by this column.
    direction: Option<&'static str>,
}

impl askama::filters::HtmlSafe for ColumnHeading<'_> {}

impl Sorting {
    /// Sorts `rows` as the field `sort` asks. Equal rows keep their order. `link` is the list's address without that field.
    pub(crate) fn apply<T>(
        rows: &mut [T],
        columns: &[Column<T>],
        params: &Params,
        link: &Link,
    ) -> Result<Self, Failure> {
        let chosen = params.text("sort");
        let wanted = chosen.strip_prefix('-').unwrap_or(chosen);
        let names = Vec::from_iter(columns.iter().map(|(name, _)| *name));
        match columns.iter().find(|(name, _)| *name == wanted) {
            Some((_, key)) if wanted == chosen => rows.sort_by_cached_key(key),
            Some((_, key)) => rows.sort_by_cached_key(|row| Reverse(key(row))),
            None if chosen.is_empty() => {}
            None => {
                let names = format::list(names);
                return Err(invalid(format!(
                    "This list cannot be sorted by {wanted:?}. At its length it sorts by: {names}."
                )));
            }
        }
        Ok(Self { columns: names, chosen: chosen.to_owned(), link: link.clone() })
    }

    /// The list's address, in this order.
    pub(crate) fn link(&self) -> Link {
        self.link.clone().with("sort", &self.chosen)
    }

    /// A column of figures has the class `number`.
    pub(crate) fn heading<'a>(&self, column: &str, title: &'a str, class: &'a str) -> ColumnHeading<'a> {
        let reversed = format!("-{column}");
        let next = if self.chosen == column { &reversed } else { column };
        let link = self.columns.contains(&column).then(|| self.link.clone().with("sort", next));
        let goes_down = class.contains("number") == (self.chosen == column);
        let is_chosen = self.chosen == column || self.chosen == reversed;
        let direction = is_chosen.then_some(if goes_down { "descending" } else { "ascending" });
        ColumnHeading { title, class, link, direction }
    }
}

/// One page of a long list.
#[derive(Debug, Template)]
#[template(path = "pager.html")]
pub(crate) struct Pager {
    noun: &'static str,
    /// The places of this page's items in the whole list.
    pub(crate) places: Range<usize>,
    total: usize,
    previous: Option<Link>,
    next: Option<Link>,
}

impl askama::filters::HtmlSafe for Pager {}

impl Pager {
    /// The page that the field `name` asks for, or the last one. `link` is the list's address.
    pub(crate) fn new(
        total: usize,
        (noun, size): (&'static str, usize),
        (params, name): (&Params, &str),
        link: &Link,
    ) -> Result<Self, Failure> {
        let pages = total.div_ceil(size).max(1);
        let page = params.number(name)?.unwrap_or(1).clamp(1, pages);
        let to = |page: usize| (1..=pages).contains(&page).then(|| link.clone().with(name, page));
        let places = (page - 1) * size..total.min(page * size);
        Ok(Self { noun, places, total, previous: to(page - 1), next: to(page + 1) })
    }

    /// As [`new`](Self::new), and cuts `items` to that page.
    pub(crate) fn cut<T>(
        items: &mut Vec<T>,
        page: (&'static str, usize),
        field: (&Params, &str),
        link: &Link,
    ) -> Result<Self, Failure> {
        let pager = Self::new(items.len(), page, field, link)?;
        items.truncate(pager.places.end);
        items.drain(..pager.places.start);
        Ok(pager)
    }
}
