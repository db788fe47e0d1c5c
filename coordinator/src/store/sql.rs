//! Statements and rows, in the terms that SQLite and PostgreSQL share.

use std::borrow::Cow;

use anyhow::{Result, bail};
use async_trait::async_trait;
use jiff::Timestamp;
use serde::de::DeserializeOwned;

#[async_trait]
pub(super) trait Connection: Send + Sync {
    /// Runs the statements in one transaction, and returns the rows of each.
    async fn transact(&self, statements: Vec<Statement>) -> Result<Vec<Vec<Row>>>;
}

/// The first statement was [`Statement::required`] and gave no row, so nothing was done.
#[derive(Debug, thiserror::Error)]
#[error("another coordinator has become the leader")]
pub(super) struct NotLeader;

#[derive(Debug, thiserror::Error)]
#[error("it is unknown whether the last write was stored")]
pub(super) struct CommitUnknown;

pub(super) struct Statement {
    pub text: Cow<'static, str>,
    pub values: Vec<Cell>,
    pub is_required: bool,
}

/// `sql!(TEXT, VALUE...)`, where the text has `$1`, `$2` and so on.
macro_rules! sql {
    ($text:expr $(, $value:expr)* $(,)?) => {
        $crate::store::sql::Statement { text: $text.into(), values: vec![$($value.into()),*], is_required: false }
    };
}
pub(super) use sql;

impl Statement {
    pub fn required(self) -> Self {
        Self { is_required: true, ..self }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Cell {
    Null,
    Number(i64),
    Text(String),
    Bytes(Vec<u8>),
}

impl From<i64> for Cell {
    fn from(number: i64) -> Self {
        Self::Number(number)
    }
}

impl From<&str> for Cell {
    /// PostgreSQL refuses a NUL, which a hook or a host may well have put in a message.
    fn from(text: &str) -> Self {
        Self::Text(text.replace('\0', "\u{fffd}"))
    }
}

impl From<String> for Cell {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<&String> for Cell {
    fn from(text: &String) -> Self {
        text.as_str().into()
    }
}

impl From<Vec<u8>> for Cell {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Bytes(bytes)
    }
}

impl<T: Into<Self>> From<Option<T>> for Cell {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

#[derive(Debug, PartialEq)]
pub(super) struct Row(pub Vec<Cell>);

impl Row {
    pub fn number(&self, column: usize) -> Result<i64> {
        let Some(Cell::Number(number)) = self.0.get(column) else {
            bail!("column {column} is no number")
        };
        Ok(*number)
    }

    pub fn text(&self, column: usize) -> Result<String> {
        let Some(Cell::Text(text)) = self.0.get(column) else {
            bail!("column {column} is no text")
        };
        Ok(text.clone())
    }

    pub fn bytes(&self, column: usize) -> Result<Vec<u8>> {
        let Some(Cell::Bytes(bytes)) = self.0.get(column) else {
            bail!("column {column} has no bytes")
        };
        Ok(bytes.clone())
    }

    pub fn time(&self, column: usize) -> Result<Timestamp> {
        Ok(Timestamp::from_second(self.number(column)?)?)
    }

    pub fn json<T: DeserializeOwned>(&self, column: usize) -> Result<T> {
        Ok(serde_json::from_str(&self.text(column)?)?)
    }

    pub fn optional<T>(
        &self,
        column: usize,
        read: fn(&Self, usize) -> Result<T>,
    ) -> Result<Option<T>> {
        (self.0.get(column) != Some(&Cell::Null)).then(|| read(self, column)).transpose()
    }
}
