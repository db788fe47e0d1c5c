//! Editing a configuration file so that all else in it stays as it was written.

use std::net::IpAddr;

/// Gives `replace` each address in the text, with its prefix length if it has one. 10.0.0.1 is no part of 10.0.0.10.
pub fn replace_addresses(
    text: &str,
    mut replace: impl FnMut(IpAddr, Option<u8>) -> Option<String>,
) -> String {
    let mut edited = String::new();
    let mut rest = text;
    while let Some(first) = rest.chars().next() {
        let length = match address_at_start(rest) {
            Some((address, prefix_length, length)) => {
                edited += replace(address, prefix_length).as_deref().unwrap_or(&rest[..length]);
                length
            }
            None => {
                let word = rest.find(|it| !is_in_word(it)).unwrap_or(rest.len());
                let length = word.max(first.len_utf8());
                edited += &rest[..length];
                length
            }
        };
        rest = &rest[length..];
    }
    edited
}

pub fn mentions(text: &str, address: IpAddr) -> bool {
    let mut is_found = false;
    replace_addresses(text, |found, _| {
        is_found |= found == address;
        None
    });
    is_found
}

fn is_in_word(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '.'
}

/// Also returns its length in the text. A colon after an IPv4 address begins a port.
fn address_at_start(text: &str) -> Option<(IpAddr, Option<u8>, usize)> {
    let up_to = |ends: fn(char) -> bool| text.split(ends).next().unwrap_or_default();
    let words = [up_to(|it| !is_in_word(it) && it != ':'), up_to(|it| !is_in_word(it))];
    let (address, end) = words.iter().find_map(|word| Some((word.parse().ok()?, word.len())))?;
    let digits =
        text[end..].strip_prefix('/').and_then(|rest| rest.split(|it| !is_in_word(it)).next());
    Some(match digits.and_then(|digits| Some((digits.parse().ok()?, digits.len()))) {
        Some((prefix_length, length)) => (address, Some(prefix_length), end + 1 + length),
        None => (address, None, end),
    })
}

pub fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive('\n')
}

pub fn is_comment(line: &str) -> bool {
    line.trim_start().starts_with(['#', ';'])
}

pub fn without_comments(text: &str) -> String {
    lines(text).filter(|line| !is_comment(line)).collect()
}

pub fn line_end(text: &str) -> &'static str {
    if text.contains("\r\n") { "\r\n" } else { "\n" }
}

/// Adds a line, after ending the last one if its writer did not.
pub fn push_line(text: &mut String, line: &str) {
    let end = line_end(text);
    if !text.is_empty() && !text.ends_with('\n') {
        text.push_str(end);
    }
    text.extend([line, end]);
}

pub fn joined(items: &[impl ToString], separator: &str) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(separator)
}

/// Takes the change from `before` to `after` out of `now`, and keeps what others have changed since.
///
/// Returns `None` if they changed the same lines.
pub fn take_back(before: &str, after: &str, now: &str) -> Option<String> {
    if now == after || now == before {
        return Some(before.to_owned());
    }
    let [before, after, mut now] = [before, after, now].map(|it| lines(it).collect::<Vec<_>>());
    let (mut old, mut new) = (0, 0);
    while old < before.len() || new < after.len() {
        // The two agree again at the nearest line that they share, or at their ends.
        let skips = (0..=before.len() + after.len())
            .flat_map(|sum| (0..=sum).map(move |removed| (removed, sum - removed)));
        let (removed, added) = skips
            .filter(|(removed, added)| old + removed <= before.len() && new + added <= after.len())
            .find(|(removed, added)| before.get(old + removed) == after.get(new + added))?;
        if removed + added > 0 {
            // Lines that were only removed go back after the line that they followed.
            let context = usize::from(added == 0 && new > 0);
            let ours = &after[new - context..new + added];
            let mut places = (0..=now.len()).filter(|at| now[*at..].starts_with(ours));
            let at = places.next()? + context;
            if !ours.is_empty() && places.next().is_some() {
                return None;
            }
            now.splice(at..at + added, before[old..old + removed].iter().copied());
        }
        old += removed + 1;
        new += added + 1;
    }
    Some(now.concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_addresses_are_found_however_they_are_spelled() {
        let found = |text| replace_addresses(text, |it, length| Some(format!("<{it} {length:?}>")));
        assert_eq!(found("é via=10.0.0.1:53,"), "é via=<10.0.0.1 None>:53,");
        assert_eq!(found("[FD00:0::05/64]"), "[<fd00::5 Some(64)>]");
        assert_eq!(found("10.0.0.0/255.0.0.0"), "<10.0.0.0 None>/<255.0.0.0 None>");
        for other in ["v10.0.0.1", "10.0.0.1.nip.io", "02:77:00:00:00:01", "1.2.3"] {
            assert_eq!(found(other), other);
        }
        assert!(!mentions("10.0.0.10 110.0.0.1", "10.0.0.1".parse().unwrap()));
    }

    #[test]
    fn taking_a_change_back_keeps_later_ones() {
        let (before, after) = ("a\nold\nb\ngone\nc\n", "a\nnew\nb\nc\nadded\n");
        let now = "first\na\nnew\nmine\nb\nc\nadded\nlast\n";
        assert_eq!(
            take_back(before, after, now).unwrap(),
            "first\na\nold\nmine\nb\ngone\nc\nlast\n"
        );
        assert_eq!(take_back(before, after, &now.replace("new", "newer")), None);
        assert_eq!(take_back(before, after, &format!("{now}new\n")), None);
    }
}
