//! Parts of messages: what a person probably meant to type, and lists that fit in a line.

use std::fmt;

use jiff::Timestamp;
use jiff::tz::TimeZone;

/// How many items of a list fit in a line.
const SHOWN: usize = 3;

/// The known word that `typed` is a near miss of.
pub fn nearest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let bare = |word: &str| word.to_lowercase().replace(['-', '_'], "");
    let typed = bare(typed);
    let distances =
        known.into_iter().map(|word| (strsim::damerau_levenshtein(&typed, &bare(word)), word));
    distances
        .filter(|(distance, word)| *distance <= (word.len() / 3).max(1))
        .min()
        .map(|(_, word)| word)
}

/// `"; did you mean X?"`, or nothing.
pub fn hint<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    nearest(typed, known).map(|near| format!("; did you mean {near}?")).unwrap_or_default()
}

/// Such as `Sat 2027-01-09 22:00 CET`.
pub fn local_time(time: Timestamp, zone: &TimeZone) -> String {
    time.to_zoned(zone.clone()).strftime("%a %F %R %Z").to_string()
}

/// A list short enough for one line.
pub fn some_of(items: &[impl fmt::Display]) -> String {
    let mut shown: Vec<String> = items.iter().take(SHOWN).map(ToString::to_string).collect();
    if items.len() > SHOWN {
        shown.push(format!("and {} more", items.len() - SHOWN));
    }
    shown.join("; ")
}

/// The same, for items that are too costly to count. `None` if there are none.
pub(crate) fn first_of(mut items: impl Iterator<Item = String>) -> Option<String> {
    let mut shown: Vec<_> = items.by_ref().take(SHOWN).collect();
    shown.extend(items.next().map(|_| "and more".to_owned()));
    (!shown.is_empty()).then(|| shown.join("; "))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_list_that_is_not_counted_still_says_that_it_goes_on() {
        let first = |count| super::first_of((0..count).map(|number: u64| number.to_string()));
        assert_eq!(first(0), None);
        assert_eq!(first(3).unwrap(), "0; 1; 2");
        assert_eq!(first(u64::MAX).unwrap(), "0; 1; 2; and more");
    }
}
