//! A maintenance window: a stretch of wall-clock time in a named time zone.

use jiff::civil::{Date, Time, Weekday};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Window {
    /// The days on which it opens; by default, all.
    #[serde(default)]
    days: Vec<Day>,
    start: Clock,
    /// At or before `start`, it is on the next day.
    end: Clock,
    time_zone: Zone,
}

impl Window {
    /// `None` if one of `windows` is open, or if there are none; otherwise when the first one opens.
    pub fn next_opening(windows: &[Self], now: Timestamp) -> Option<Timestamp> {
        let stretches = windows.iter().flat_map(|window| window.stretches_around(now));
        stretches
            .filter(|(_, end)| now < *end)
            .map(|(start, _)| start)
            .min()
            .filter(|start| now < *start)
    }

    /// From yesterday's, which may still be open, to that of two weeks on, in case a change of
    /// the clocks swallows next week's.
    fn stretches_around(&self, now: Timestamp) -> impl Iterator<Item = (Timestamp, Timestamp)> {
        let today = self.time_zone.0.to_datetime(now).date();
        (-1..=14).filter_map(move |days: i32| self.stretch_on(today.checked_add(days.days()).ok()?))
    }

    fn stretch_on(&self, date: Date) -> Option<(Timestamp, Timestamp)> {
        if !self.days.is_empty() && !self.days.contains(&Day(date.weekday())) {
            return None;
        }
        let last_date = if self.end.0 > self.start.0 { date } else { date.tomorrow().ok()? };
        let at = |date: Date, clock: Clock| {
            self.time_zone.0.to_timestamp(date.to_datetime(clock.0)).ok()
        };
        Some((at(date, self.start)?, at(last_date, self.end)?)).filter(|(start, end)| start < end)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(super) struct Day(Weekday);

impl TryFrom<String> for Day {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let mut week = Weekday::Monday.cycle_forward().take(7).map(Self);
        week.find(|day| {
            text.len() >= 3 && String::from(*day).to_lowercase().starts_with(&text.to_lowercase())
        })
        .ok_or_else(|| format!("{text:?} is not a day; write Mon, Tue, Wed, Thu, Fri, Sat or Sun"))
    }
}

impl From<Day> for String {
    fn from(day: Day) -> Self {
        let name = match day.0 {
            Weekday::Monday => "Monday",
            Weekday::Tuesday => "Tuesday",
            Weekday::Wednesday => "Wednesday",
            Weekday::Thursday => "Thursday",
            Weekday::Friday => "Friday",
            Weekday::Saturday => "Saturday",
            Weekday::Sunday => "Sunday",
        };
        name.to_owned()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(super) struct Clock(Time);

impl TryFrom<String> for Clock {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text == "24:00" {
            return Ok(Self(Time::midnight()));
        }
        let time = Time::strptime("%H:%M", &text);
        time.map(Self).map_err(|_| format!("{text:?} is not a time of day; write it as 22:30"))
    }
}

impl From<Clock> for String {
    fn from(clock: Clock) -> Self {
        clock.0.strftime("%H:%M").to_string()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(super) struct Zone(TimeZone);

impl TryFrom<String> for Zone {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let unknown = |_| {
            format!(
                "{name:?} is not in this machine's tzdata; write UTC, or a name such as Europe/Berlin"
            )
        };
        TimeZone::get(&name).map(Self).map_err(unknown)
    }
}

impl From<Zone> for String {
    fn from(zone: Zone) -> Self {
        zone.0.iana_name().unwrap_or("UTC").to_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn opening(window: &str, now: &str) -> Option<String> {
        let window: Window = serde_saphyr::from_str(window).unwrap();
        Window::next_opening(&[window], now.parse().unwrap()).map(|at| at.to_string())
    }

    #[test]
    fn a_window_runs_past_midnight_in_its_own_zone() {
        let window = "{days: [saturday], start: 22:00, end: 4:00, timeZone: Europe/Berlin}";
        assert_eq!(opening(window, "2026-01-10T20:59:59Z").unwrap(), "2026-01-10T21:00:00Z");
        assert_eq!(opening(window, "2026-01-10T21:00:00Z"), None);
        assert_eq!(opening(window, "2026-01-11T02:59:59Z"), None);
        assert_eq!(opening(window, "2026-01-11T03:00:00Z").unwrap(), "2026-01-17T21:00:00Z");
        assert_eq!(opening(window, "2026-07-11T12:00:00Z").unwrap(), "2026-07-11T20:00:00Z");
    }

    #[test]
    fn an_hour_that_the_clocks_skip_opens_a_week_later() {
        let window = "{days: [Sun], start: 02:00, end: 03:00, timeZone: Europe/Berlin}";
        assert_eq!(opening(window, "2026-03-22T12:00:00Z").unwrap(), "2026-04-05T00:00:00Z");
    }
}
