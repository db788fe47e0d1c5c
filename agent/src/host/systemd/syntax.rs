//! The syntax of systemd's unit files and environment files, with positions, so that an edit disturbs nothing else.

use std::ops::Range;

/// A `KEY=VALUE` of the `[Service]` section, with its continuation lines.
pub struct Directive {
    pub key: String,
    /// Comments and line breaks are replaced by spaces, so that offsets in the value match those in the file.
    pub value: String,
    pub span: Range<usize>,
}

#[derive(Clone)]
pub struct Word {
    pub text: String,
    pub span: Range<usize>,
}

impl Directive {
    pub fn words(&self) -> Vec<Word> {
        words(&self.value, self.span.end - self.value.len())
    }
}

pub fn directives(text: &str) -> Vec<Directive> {
    let mut found = Vec::new();
    let mut in_service = false;
    let mut start = 0;
    for line in join_lines(text).split('\n') {
        let span = start..start + line.len();
        start = span.end + 1;
        if line.trim_start_matches('\u{feff}').trim_start().starts_with('[') {
            in_service = line.contains("[Service]");
        } else if in_service && let Some((key, value)) = line.split_once('=') {
            found.push(Directive { key: key.trim().to_owned(), value: value.to_owned(), span });
        }
    }
    found
}

/// Puts each directive on one line and blanks the comments, keeping every byte's position.
fn join_lines(text: &str) -> String {
    let mut joined = String::with_capacity(text.len());
    let mut continuing = false;
    for line in text.split_inclusive('\n') {
        let content = line.trim_end_matches(['\r', '\n']);
        let kept = if is_comment(line) {
            ""
        } else {
            continuing = (content.len() - content.trim_end_matches('\\').len()) % 2 == 1;
            &content[..content.len() - usize::from(continuing)]
        };
        let end = if line.ends_with('\n') && !continuing { "\n" } else { "" };
        joined.extend([kept, &" ".repeat(line.len() - kept.len() - end.len()), end]);
    }
    joined
}

fn is_comment(line: &str) -> bool {
    line.trim_start().starts_with(['#', ';'])
}

/// Splits as systemd does. Unlike a shell, it honors a backslash between single quotes.
pub fn words(text: &str, offset: usize) -> Vec<Word> {
    let mut words = Vec::new();
    let mut characters = text.char_indices().peekable();
    loop {
        while characters.next_if(|(_, character)| character.is_ascii_whitespace()).is_some() {}
        let Some(&(start, _)) = characters.peek() else { return words };
        let mut word = String::new();
        let mut quote = None;
        while let Some((_, character)) =
            characters.next_if(|(_, next)| quote.is_some() || !next.is_ascii_whitespace())
        {
            match character {
                '\\' => word.extend(characters.next().map(|(_, escaped)| match escaped {
                    'n' => '\n',
                    't' => '\t',
                    's' => ' ',
                    other => other,
                })),
                '\'' | '"' if quote.is_none() => quote = Some(character),
                _ if quote == Some(character) => quote = None,
                _ => word.push(character),
            }
        }
        let end = characters.peek().map_or(text.len(), |&(at, _)| at);
        words.push(Word { text: word, span: offset + start..offset + end });
    }
}

/// Quotes one word of a command line, so that systemd expands nothing in it.
pub fn quote(word: &str) -> String {
    let escaped = word.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    format!("\"{}\"", escaped.replace('%', "%%").replace('$', "$$"))
}

/// Parses the assignments in an environment file.
pub fn variables(text: &str) -> Vec<(String, String)> {
    let mut lines = text.trim_start_matches('\u{feff}').lines();
    let mut found = Vec::new();
    while let Some(line) = lines.next() {
        if is_comment(line) {
            continue;
        }
        let Some((name, value)) = line.split_once('=') else { continue };
        let mut value = value.trim_start().to_owned();
        if value.starts_with(['\'', '"']) {
            while let (None, Some(next)) = (shlex::split(&value), lines.clone().next()) {
                value = format!("{value}\n{next}");
                lines.next();
            }
            value = shlex::split(&value).unwrap_or_default().join(" ");
        } else {
            value.truncate(value.trim_end().len());
            while let Some(head) = value.strip_suffix('\\') {
                value = format!("{head}{}", lines.next().unwrap_or_default().trim_end());
            }
        }
        // systemd skips `export NAME=...`, as it does any name with a blank in it.
        if !name.trim().contains(char::is_whitespace) {
            found.push((name.trim().to_owned(), value));
        }
    }
    found
}

/// Replaces spans, which must not overlap.
pub fn edit(text: &str, mut edits: Vec<(Range<usize>, String)>) -> String {
    edits.sort_by_key(|(span, _)| span.start);
    let mut text = text.to_owned();
    for (span, replacement) in edits.into_iter().rev() {
        text.replace_range(span, &replacement);
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assignment(name: &str, value: &str) -> String {
        let escape = |text: String, special: char| text.replace(special, &format!("\\{special}"));
        format!("{name}=\"{}\"\n", ['\\', '"', '$', '`'].into_iter().fold(value.to_owned(), escape))
    }

    fn commands(unit: &str) -> Vec<Vec<String>> {
        let texts = |directive: &Directive| directive.words().into_iter().map(|w| w.text).collect();
        directives(unit).iter().map(texts).collect()
    }

    #[test]
    fn a_command_spans_lines_and_comments_until_a_blank_line() {
        let unit = "[Unit]\nAfter=x\n[Service]\n# ExecStart=old \\\nExecStart=/bin/k3s \\\n    agent \\\n\
                    \t'--node-label' \\\n# für das Regal\n\t'a b' \\\n\t\"it's\" x\\\\ \\\n\nType=notify";
        let expected =
            [vec!["/bin/k3s", "agent", "--node-label", "a b", "it's", "x\\"], vec!["notify"]];
        assert_eq!(commands(unit), expected);
        assert_eq!(commands(&format!("\u{feff}{}", unit.replace('\n', "\r\n"))), expected);
        assert_eq!(&unit[directives(unit)[0].words()[3].span.clone()], "'a b'");
    }

    #[test]
    fn variables_are_bare_or_quoted() {
        let file = "\u{feff}A=1\r\n# B=2\n C = two words \nD='it'\"'\"'s'\nE=\"a\\\"b\nc\"\nexport F=6\nG=x\\\ny\nH=";
        let read: Vec<_> =
            variables(file).iter().map(|(name, value)| format!("{name}:{value}")).collect();
        assert_eq!(read, ["A:1", "C:two words", "D:it's", "E:a\"b\nc", "G:xy", "H:"]);
    }

    #[test]
    fn any_value_survives_being_written() {
        let mut random = fastrand::Rng::with_seed(3);
        let alphabet: Vec<char> = "a ü'\"\\$`#=\n".chars().collect();
        for _ in 0..2000 {
            let value: String =
                (0..random.usize(..8)).map(|_| alphabet[random.usize(..alphabet.len())]).collect();
            assert_eq!(variables(&assignment("A", &value)), [("A".to_owned(), value.clone())]);
            assert_eq!(words(&quote(&value), 0)[0].text.replace("$$", "$"), value);
        }
    }
}
