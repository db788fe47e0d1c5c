//! What a person probably meant to type.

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
