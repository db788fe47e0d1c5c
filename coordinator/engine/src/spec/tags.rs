//! Finding YAML tags. A parser drops one in silence, so that an unquoted `! KEY` would read as its opposite.

use serde_saphyr::granit_parser::{Marker, Scanner, StrInput, TokenType};

/// YAML's own types, such as `!!str`. Tools write them, and they mean what they say.
const STANDARD: [&str; 8] = ["str", "int", "float", "bool", "null", "seq", "map", "merge"];

/// The line and column of the first other tag, well formed or not.
pub fn first_tag(text: &str) -> Option<(u64, u64)> {
    let text = text.trim_start_matches('\u{feff}');
    let is_at_tag = |at: &Marker| text.chars().nth(at.index()) == Some('!');
    let at = Scanner::new(StrInput::new(text)).find_map(|token| {
        match token.map(|token| token.into_parts()) {
            Ok((span, TokenType::Tag(handle, name))) => {
                (handle != "!!" || !STANDARD.contains(&&*name)).then_some(span.start)
            }
            Ok(_) => None,
            Err(fault) => Some(*fault.marker()).filter(is_at_tag),
        }
    })?;
    Some((at.line() as u64, at.col() as u64 + 1))
}
