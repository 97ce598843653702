//! Checks a message in Kafka's protocol against its layout before it is decoded.
//!
//! The decoder allocates for whatever count a message gives, so a few bytes could otherwise claim gigabytes. The
//! check walks the same bytes, and allocates only to note strings that are not UTF-8.

mod text;

use self::text::InvalidText;

/// The most list items and tagged fields in one request. Each decodes to about a hundred bytes.
pub const MAX_ITEMS: usize = 250_000;

/// One field of a message.
#[derive(Clone, Copy, Debug)]
pub enum Shape {
    /// So many bytes.
    Fixed(usize),
    Text,
    Blob,
    /// A list of strings or numbers.
    List(&'static Shape),
    /// A list of structures.
    Rows(&'static [Shape]),
    /// As `Rows`, where each row is costly to serve.
    FewRows(&'static [Shape]),
    Struct(&'static [Shape]),
    /// A structure that may be null.
    Maybe(&'static [Shape]),
    /// A field that is there from this version on.
    Since(i16, &'static Shape),
    /// A field that is there up to this version.
    Until(i16, &'static Shape),
    /// A tagged field that the decoder knows. It reads these by their shape and ignores their stated size.
    Tagged(u32, &'static Shape),
}

pub const BOOL: Shape = Shape::Fixed(1);
pub const I8: Shape = Shape::Fixed(1);
pub const I16: Shape = Shape::Fixed(2);
pub const I32: Shape = Shape::Fixed(4);
pub const I64: Shape = Shape::Fixed(8);
pub const UUID: Shape = Shape::Fixed(16);

const MAX_FEW_ROWS: usize = 10_000;
/// Handlers hash or copy a topic's name for each partition listed under it. Every item is allowed the longest name that
/// a topic or group may have.
const NAME_BYTES_PER_ITEM: usize = 255;

/// The error says what is wrong with the message.
pub type Checked<T = ()> = Result<T, &'static str>;

/// A position in a message.
#[derive(Debug)]
pub struct Walk<'a> {
    pub rest: &'a [u8],
    version: i16,
    /// Lengths are varints, and structures end with tagged fields.
    flexible: bool,
    items_left: usize,
    /// The length of the last string, which for a list is the name that its items come under.
    name_bytes: usize,
    repeated_name_bytes_left: usize,
    invalid_texts: Vec<InvalidText>,
}

impl<'a> Walk<'a> {
    pub fn new(bytes: &'a [u8], version: i16, flexible: bool) -> Self {
        Self {
            rest: bytes,
            version,
            flexible,
            items_left: MAX_ITEMS,
            name_bytes: 0,
            repeated_name_bytes_left: MAX_ITEMS * NAME_BYTES_PER_ITEM,
            invalid_texts: Vec::new(),
        }
    }

    /// Allows another number than [`MAX_ITEMS`].
    #[must_use]
    pub fn with_max_items(self, items: usize) -> Self {
        Self { items_left: items, repeated_name_bytes_left: items * NAME_BYTES_PER_ITEM, ..self }
    }

    pub fn take(&mut self, len: usize) -> Checked<&'a [u8]> {
        self.rest.split_off(..len).ok_or("a field runs past the end of the request")
    }

    pub fn i16(&mut self) -> Checked<i16> {
        self.take(2).map(|bytes| i16::from_be_bytes([bytes[0], bytes[1]]))
    }

    pub fn i32(&mut self) -> Checked<i32> {
        self.take(4).map(|bytes| i32::from_be_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]))
    }

    fn varint(&mut self) -> Checked<usize> {
        let mut value = 0_u64;
        for shift in [0, 7, 14, 21, 28] {
            let byte = self.take(1)?[0];
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return u32::try_from(value).map(|value| value as usize).map_err(|_| "a varint is too large");
            }
        }
        Err("a varint is too long")
    }

    /// A length or count. Null counts as 0.
    fn length(&mut self, short: bool) -> Checked<usize> {
        let length = match (self.flexible, short) {
            (true, _) => return Ok(self.varint()?.saturating_sub(1)),
            (false, true) => self.i16()?.into(),
            (false, false) => self.i32()?,
        };
        if length == -1 { Ok(0) } else { usize::try_from(length).map_err(|_| "a length is negative") }
    }

    fn spend(&mut self, items: usize) -> Checked<usize> {
        if items > self.rest.len() {
            return Err("a count is larger than what follows it");
        }
        self.items_left = self.items_left.checked_sub(items).ok_or("it has more than 250,000 items")?;
        Ok(items)
    }

    fn count(&mut self) -> Checked<usize> {
        let count = self.length(false).and_then(|count| self.spend(count))?;
        let left = self.repeated_name_bytes_left.checked_sub(count.saturating_mul(self.name_bytes));
        self.repeated_name_bytes_left = left.ok_or("it lists many items under a name that is too long")?;
        Ok(count)
    }

    pub fn structure(&mut self, fields: &[Shape]) -> Checked {
        fields.iter().try_for_each(|field| self.field(field))?;
        let tags = if self.flexible { self.varint().and_then(|count| self.spend(count))? } else { 0 };
        for _ in 0..tags {
            let tag = self.varint()?;
            let size = self.varint()?;
            let value = self.take(size)?;
            for field in fields {
                if let Shape::Tagged(known, shape) = field
                    && *known as usize == tag
                {
                    let mut inner = Walk { rest: value, invalid_texts: Vec::new(), ..*self };
                    inner.field(shape)?;
                    if !inner.rest.is_empty() {
                        return Err("a tagged field is shorter than its stated size");
                    }
                    self.items_left = inner.items_left;
                }
            }
        }
        Ok(())
    }

    fn text(&mut self) -> Checked {
        let field_from_end = self.rest.len();
        let len = self.length(true)?;
        if len > i16::MAX as usize {
            return Err("a string is longer than 32,767 bytes");
        }
        self.name_bytes = len;
        if str::from_utf8(self.take(len)?).is_err() {
            self.name_bytes = len * char::REPLACEMENT_CHARACTER.len_utf8();
            self.invalid_texts.push(InvalidText { field_from_end, len, after_bytes: self.rest.len() });
        }
        Ok(())
    }

    fn field(&mut self, shape: &Shape) -> Checked {
        match *shape {
            Shape::Fixed(len) => self.take(len).map(drop),
            Shape::Text => self.text(),
            Shape::Blob => self.length(false).and_then(|len| self.take(len)).map(drop),
            Shape::List(item) => (0..self.count()?).try_for_each(|_| self.field(item)),
            Shape::Rows(fields) => (0..self.count()?).try_for_each(|_| self.structure(fields)),
            Shape::FewRows(fields) => match self.count()? {
                count if count > MAX_FEW_ROWS => Err("it names more than 10,000 topics or resources"),
                count => (0..count).try_for_each(|_| self.structure(fields)),
            },
            Shape::Struct(fields) => self.structure(fields),
            Shape::Maybe(fields) if self.take(1)? == [1] => self.structure(fields),
            Shape::Since(first, shape) if self.version >= first => self.field(shape),
            Shape::Until(last, shape) if self.version <= last => self.field(shape),
            Shape::Maybe(_) | Shape::Since(..) | Shape::Until(..) | Shape::Tagged(..) => Ok(()),
        }
    }
}
