//! Within each crate, top-level modules import each other in one direction only.

#![cfg(test)]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use noderoll_tests::repository;

/// A source file's module path, such as `["store", "lease"]`, and its text.
type Source = (Vec<String>, String);

/// For each top-level module, the others that it names, each with the path of a module that does so.
type Imports = BTreeMap<String, BTreeMap<String, String>>;

fn read_sources(directory: &Path, module: &[String], sources: &mut Vec<Source>) {
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let mut module = module.to_vec();
        if !["mod", "lib", "main"].contains(&name) {
            module.push(name.to_owned());
        }
        if path.is_dir() {
            read_sources(&path, &module, sources);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            sources.push((module, fs::read_to_string(&path).unwrap()));
        }
    }
}

/// Splits code into words and single marks. Comments and string literals are left out.
fn tokens(mut text: &str) -> Vec<&str> {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let mut tokens = Vec::new();
    while let Some(first) = text.chars().next() {
        let through = |skip: usize, end: &str| {
            text[skip..].find(end).map_or(text.len(), |at| skip + at + end.len())
        };
        let length = if text.starts_with("//") {
            through(2, "\n")
        } else if text.starts_with("r#\"") || text.starts_with("br#\"") {
            through(through(0, "\""), "\"#")
        } else if text.starts_with("r\"") {
            through(2, "\"")
        } else if text.starts_with("'\\") {
            through(3, "'")
        } else if first == '\'' && text.get(2..3) == Some("'") {
            3
        } else if first == '"' {
            let mut escaped = false;
            let is_end = |c| {
                let is_end = c == '"' && !escaped;
                escaped = c == '\\' && !escaped;
                is_end
            };
            text[1..].find(is_end).map_or(text.len(), |at| at + 2)
        } else {
            let word = text.find(|c| !is_word(c)).unwrap_or(text.len());
            let length = word.max(first.len_utf8());
            if !first.is_whitespace() {
                tokens.push(&text[..length]);
            }
            length
        };
        text = &text[length..];
    }
    tokens
}

/// Returns the first name of each path in a `use` tree: `a` and `c` for `{a::{b}, c}`.
fn heads<'a>(tree: &[&'a str]) -> Vec<&'a str> {
    let mut heads = Vec::new();
    let mut depth = 0;
    for (place, token) in tree.iter().enumerate() {
        match *token {
            "{" => depth += 1,
            "}" => depth -= 1,
            name if place == 0 || depth == 1 && ["{", ","].contains(&tree[place - 1]) => {
                heads.push(name)
            }
            _ => {}
        }
        if depth == 0 {
            break;
        }
    }
    heads
}

/// Returns the names that a module takes from its crate's root, by `crate::` or by enough `super::`.
fn names_from_root<'a>(tokens: &[&'a str], module_depth: usize) -> Vec<&'a str> {
    let mut names = Vec::new();
    let mut braces = 0;
    // Each inline module that is open has an entry: the depth of braces outside it.
    let mut inline = Vec::new();
    for place in 0..tokens.len() {
        let mut rest = &tokens[place..];
        match rest {
            ["mod", _, "{", ..] => inline.push(braces),
            ["{", ..] => braces += 1,
            ["}", ..] => {
                braces -= 1;
                inline.retain(|outside| *outside < braces);
            }
            ["crate", ":", ":", tree @ ..] => names.extend(heads(tree)),
            ["super", ..] => {
                let mut ups = 0;
                while let ["super", ":", ":", tree @ ..] = rest {
                    ups += 1;
                    rest = tree;
                }
                if ups == module_depth + inline.len() {
                    names.extend(heads(rest));
                }
            }
            _ => {}
        }
    }
    names
}

fn imports(sources: &[Source]) -> Imports {
    let modules: BTreeSet<_> = sources.iter().filter_map(|(path, _)| path.first()).collect();
    // A name that the root re-exports counts as the module that it comes from.
    let mut owners = BTreeMap::new();
    for (_, root) in sources.iter().filter(|(path, _)| path.is_empty()) {
        for item in tokens(root).split(|token| *token == ";") {
            let mut names = item.iter().skip_while(|token| **token != "use");
            if let Some(owner) = names.find_map(|name| modules.iter().find(|it| **it == name)) {
                owners.extend(names.map(|name| (*name, *owner)));
            }
        }
    }
    owners.extend(modules.iter().map(|module| (module.as_str(), *module)));

    let mut imports = Imports::new();
    for (path, text) in sources {
        let Some(module) = path.first() else { continue };
        for name in names_from_root(&tokens(text), path.len()) {
            if let Some(owner) = owners.get(name).filter(|owner| **owner != module) {
                let named = imports.entry(module.clone()).or_default();
                named.insert(owner.to_string(), path.join("::"));
            }
        }
    }
    imports
}

/// Returns the imports that make up one cycle, or none if there is no cycle.
fn find_cycle(sources: &[Source]) -> Vec<String> {
    let mut imports = imports(sources);
    // A module that imports none of the remaining ones is in no cycle.
    loop {
        let remaining: BTreeSet<_> = imports.keys().cloned().collect();
        imports.retain(|_, named| {
            named.retain(|other, _| remaining.contains(other));
            !named.is_empty()
        });
        if imports.len() == remaining.len() {
            break;
        }
    }
    // Every module that is left imports another, so any walk comes back on itself.
    let Some(mut module) = imports.keys().next() else { return Vec::new() };
    let mut walk = Vec::new();
    while walk.iter().all(|(visited, _)| *visited != module) {
        let (next, place) = imports[module].first_key_value().unwrap();
        walk.push((module, format!("{place} imports {next}")));
        module = next;
    }
    walk.into_iter().skip_while(|(visited, _)| *visited != module).map(|(_, step)| step).collect()
}

fn require_no_cycle(directory: &str) {
    let mut sources = Vec::new();
    read_sources(&repository(directory), &[], &mut sources);
    assert!(imports(&sources).len() > 3, "hardly any imports were found in {directory}");
    let cycle = find_cycle(&sources);
    assert!(cycle.is_empty(), "{directory} has an import cycle: {}", cycle.join("; "));
}

#[test]
fn the_engine_has_no_import_cycle() {
    require_no_cycle("coordinator/engine/src");
}

#[test]
fn the_coordinator_has_no_import_cycle() {
    require_no_cycle("coordinator/src");
}

#[test]
fn the_agent_has_no_import_cycle() {
    require_no_cycle("agent/src");
}

/// In this crate `a` imports `b`, `b` imports `c`, and `c::inner` holds `text`.
fn cycle_with(text: &str) -> Vec<String> {
    let files = [
        ("", "mod a; mod b; mod c; mod d; pub use a::{Thing, other as alias};"),
        ("a", "use crate::b::B;"),
        ("b", "use super::{c::C, d};"),
        ("c inner", text),
        ("d", ""),
    ];
    let path = |path: &str| path.split_whitespace().map(str::to_owned).collect();
    find_cycle(&files.map(|(module, text)| (path(module), text.to_owned())))
}

#[test]
fn a_cycle_is_found_however_the_import_is_written() {
    for text in [
        "use crate::a;",
        "use crate::{d::{x, y}, a::Thing};",
        "use crate::Thing;",
        "use super::super::alias;",
        r#"fn f() { g('"', "\"\\"); crate::a::run() }"#,
        "mod tests { use super::super::super::a; }",
        "mod tests { fn f() {} } use super::super::a;",
    ] {
        assert_eq!(
            cycle_with(text),
            ["a imports b", "b imports c", "c::inner imports a"],
            "{text}"
        );
    }
}

#[test]
fn what_only_looks_like_an_import_makes_no_cycle() {
    for text in [
        "/// See [`crate::a`].",
        r##"const TEXTS: [&str; 2] = ["crate::a", r#"" crate::a"#];"##,
        "use crate::d::{a, b};",
        "use super::a;",
        "mod tests { use super::super::a; }",
    ] {
        assert_eq!(cycle_with(text), [""; 0], "{text}");
    }
}
