//! A maintenance window: a stretch of wall-clock time in a named time zone.

use std::ops::{Range, RangeInclusive};

use jiff::Timestamp;
use jiff::civil::{Date, Time, Weekday};
use jiff::tz::TimeZone;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ClusterSpec, RolloutSpec};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Window {
    /// The days on which it opens; by default, all.
    #[serde(default)]
    days: Vec<Day>,
    start: Clock,
    /// At or before `start`, it is on the next day.
    end: Clock,
    /// By default that of the rollout's `schedule`, or else UTC.
    time_zone: Option<Zone>,
    /// It is closed for the whole of these dates, and does not open on them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    except: Vec<Dates>,
}

/// The windows of a cluster or of a rollout. They are open if any one is, or if there are none.
pub(crate) struct Windows<'a> {
    all: &'a [Window],
    default_zone: TimeZone,
}

type Stretch = Range<Timestamp>;

impl<'a> Windows<'a> {
    /// The cluster's and the rollout's. A node starts only while both are open.
    pub fn of(cluster: Option<&'a ClusterSpec>, rollout: &'a RolloutSpec) -> [Self; 2] {
        let zone = rollout.schedule.as_ref().map(|it| it.time_zone.clone()).unwrap_or_default();
        [
            Self { all: cluster.map_or(&[], |it| &it.windows), default_zone: TimeZone::UTC },
            Self { all: &rollout.windows, default_zone: zone.0 },
        ]
    }

    /// `None` while they are open.
    pub fn next_opening(&self, now: Timestamp) -> Option<Timestamp> {
        if self.all.is_empty() {
            return None;
        }
        Some(self.first_stretch(now).map_or(Timestamp::MAX, |it| it.start)).filter(|at| now < *at)
    }

    /// Whether they have been open at some time since `since`, and have closed after that.
    pub fn has_closed_between(&self, since: Timestamp, now: Timestamp) -> bool {
        let Some(mut open) = self.first_stretch(since) else { return false };
        while open.end <= now {
            match self.first_stretch(open.end) {
                Some(next) if next.start <= open.end => open = next,
                _ => return true,
            }
        }
        false
    }

    /// If they are closed at this time and an `except` covers it, gives a time until which that holds.
    pub fn excepted_until(&self, time: Timestamp) -> Option<Timestamp> {
        let opens = self.next_opening(time)?;
        let ends = self.zoned().filter_map(|(window, zone)| window.excepted_until(time, zone));
        ends.max().map(|end| end.min(opens))
    }

    fn first_stretch(&self, now: Timestamp) -> Option<Stretch> {
        let stretches = self.zoned().filter_map(|(window, zone)| window.first_stretch(now, zone));
        stretches.min_by_key(|stretch| stretch.start)
    }

    fn zoned(&self) -> impl Iterator<Item = (&Window, &TimeZone)> {
        self.all.iter().map(|it| (it, it.time_zone.as_ref().map_or(&self.default_zone, |it| &it.0)))
    }
}

impl Window {
    /// The first that has not ended. It may have opened yesterday.
    fn first_stretch(&self, now: Timestamp, zone: &TimeZone) -> Option<Stretch> {
        let mut date = zone.to_datetime(now).date().yesterday().ok()?;
        loop {
            if let Some(excepted) = self.exception_on(date) {
                date = *excepted.0.end();
            } else if let Some(mut stretch) = self.stretch_on(date, zone) {
                let tomorrow = date.tomorrow().ok()?;
                if self.exception_on(tomorrow).is_some() {
                    stretch.end = stretch.end.min(zone.to_timestamp(tomorrow.into()).ok()?);
                }
                if now < stretch.end && !stretch.is_empty() {
                    return Some(stretch);
                }
            }
            date = date.tomorrow().ok()?;
        }
    }

    fn excepted_until(&self, time: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
        let today = zone.to_datetime(time).date();
        if let Some(excepted) = self.exception_on(today) {
            let end = excepted.0.end().tomorrow().and_then(|date| zone.to_timestamp(date.into()));
            return Some(end.unwrap_or(Timestamp::MAX));
        }
        let yesterday = today.yesterday().ok()?;
        self.exception_on(yesterday)?;
        self.stretch_on(yesterday, zone).filter(|it| it.contains(&time)).map(|it| it.end)
    }

    fn exception_on(&self, date: Date) -> Option<&Dates> {
        self.except.iter().find(|dates| dates.0.contains(&date))
    }

    /// What it would be with no `except`. A change of the clocks may leave it empty.
    fn stretch_on(&self, date: Date, zone: &TimeZone) -> Option<Stretch> {
        if !self.days.is_empty() && !self.days.contains(&Day(date.weekday())) {
            return None;
        }
        let last_date = if self.end.0 > self.start.0 { date } else { date.tomorrow().ok()? };
        let at = |date: Date, clock: Clock| zone.to_timestamp(date.to_datetime(clock.0)).ok();
        Some(at(date, self.start)?..at(last_date, self.end)?)
    }
}

/// One date, or all from the first to the last.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(super) struct Dates(RangeInclusive<Date>);

impl TryFrom<String> for Dates {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (first, last) = text.split_once("..").unwrap_or((&text, &text));
        // A tool that has passed the file through its own YAML parser may have made a midnight of the date.
        let read = |date: &str| date.trim().trim_end_matches("T00:00:00Z").parse::<Date>();
        match (read(first), read(last)) {
            (Ok(first), Ok(last)) if first <= last => Ok(Self(first..=last)),
            (Ok(_), Ok(_)) => Err(format!("{text:?} ends before it begins")),
            _ => Err(format!(
                "{text:?} is not a date; write 2027-12-25, or 2027-12-20..2028-01-03 for a range"
            )),
        }
    }
}

impl From<Dates> for String {
    fn from(dates: Dates) -> Self {
        let (first, last) = dates.0.into_inner();
        if first == last { first.to_string() } else { format!("{first}..{last}") }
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
pub(super) struct Zone(pub(super) TimeZone);

impl Default for Zone {
    fn default() -> Self {
        Self(TimeZone::UTC)
    }
}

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
        let rollout = rollout(&format!("windows: [{window}]"));
        Windows::of(None, &rollout)[1].next_opening(now.parse().unwrap()).map(|at| at.to_string())
    }

    fn rollout(spec: &str) -> RolloutSpec {
        serde_saphyr::from_str(&format!("{{{spec}}}")).unwrap()
    }

    #[test]
    fn an_excepted_date_ends_the_night_before_it_and_has_no_night_of_its_own() {
        let window = "{start: 22:00, end: 04:00, except: [2027-12-25]}";
        assert_eq!(opening(window, "2027-12-24T23:59:59Z"), None);
        for closed in ["2027-12-25T00:00:00Z", "2027-12-25T23:00:00Z", "2027-12-26T03:00:00Z"] {
            assert_eq!(opening(window, closed).unwrap(), "2027-12-26T22:00:00Z");
        }
    }

    #[test]
    fn a_freeze_of_any_length_keeps_it_closed() {
        let until = |last: &str| {
            let window =
                format!("{{days: [Sat], start: 22:00, end: 04:00, except: [2027-12-01..{last}]}}");
            opening(&window, "2027-12-04T23:00:00Z").unwrap()
        };
        assert_eq!(until("2028-02-29"), "2028-03-04T22:00:00Z");
        assert_eq!(until("9999-12-31"), Timestamp::MAX.to_string());
        for bad in ["25.12.2027", "2027-02-30", "2028-01-03..2027-12-20", ""] {
            assert!(Dates::try_from(bad.to_owned()).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_window_with_no_zone_has_that_of_the_schedule() {
        let spec = rollout(
            "schedule: {cron: '@daily', timeZone: Asia/Tokyo}, windows: [{start: 22:00, end: 04:00}]",
        );
        let opens =
            Windows::of(None, &spec)[1].next_opening("2027-01-01T00:00:00Z".parse().unwrap());
        assert_eq!(opens.unwrap().to_string(), "2027-01-01T13:00:00Z");
    }

    #[test]
    fn windows_that_touch_do_not_close_between_them() {
        let spec = rollout("windows: [{days: [Sat, Sun], start: 00:00, end: 24:00}]");
        let has_closed = |now: &str| {
            let friday = "2027-01-01T12:00:00Z".parse().unwrap();
            Windows::of(None, &spec)[1].has_closed_between(friday, now.parse().unwrap())
        };
        let times = [
            "2027-01-01T13:00:00Z",
            "2027-01-03T12:00:00Z",
            "2027-01-04T00:00:00Z",
            "2027-01-09T12:00:00Z",
        ];
        assert_eq!(times.map(has_closed), [false, false, true, true]);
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
