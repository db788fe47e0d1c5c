//! A rollout's `schedule`: the times at which it starts by itself.

use croner::parser::{CronParser, Seconds, Year};
use jiff::{SignedDuration, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::window::Zone;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(
    rename_all = "camelCase",
    deny_unknown_fields,
    expecting = r#"{cron: "0 22 * * Sat", timeZone: ZONE}"#
)]
pub struct ScheduleSpec {
    cron: Cron,
    #[serde(default)]
    pub(super) time_zone: Zone,
}

impl ScheduleSpec {
    pub fn cron(&self) -> &str {
        &self.cron.text
    }

    pub fn time_zone(&self) -> String {
        self.time_zone.clone().into()
    }

    /// A time of day that the clocks skip comes when they have changed, and one that they repeat comes once.
    pub(crate) fn first_after(&self, time: Timestamp) -> Option<Timestamp> {
        let whole = Timestamp::from_second(time.as_second()).ok()?;
        let zoned = whole.to_zoned(self.time_zone.0.clone());
        Some(self.cron.pattern.find_next_occurrence(&zoned, false).ok()?.timestamp())
    }

    /// The last start after `since`, up to and including `now`.
    pub(crate) fn last_between(&self, since: Timestamp, now: Timestamp) -> Option<Timestamp> {
        let next = |time: &Timestamp| self.first_after(*time).filter(|start| *start <= now);
        let first = next(&since)?;
        // The search begins near `now`, since a clock that was years behind leaves millions of starts.
        let last_within = |hours| {
            let from = now.checked_sub(SignedDuration::from_hours(hours)).ok()?;
            std::iter::successors(next(&from.max(first)), next).last()
        };
        [1, 24, 32 * 24, 100 * 366 * 24].into_iter().find_map(last_within).or(Some(first))
    }

    /// Writes the time as a clock in the schedule's zone shows it.
    pub fn show(&self, time: Timestamp) -> String {
        crate::text::local_time(time, &self.time_zone.0)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(super) struct Cron {
    text: String,
    pattern: Box<croner::Cron>,
}

impl TryFrom<String> for Cron {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let form = "write the minute, hour, day, month and weekday, as in \"0 22 * * Sat#2\"";
        if text.contains("TZ=") {
            return Err("give the zone under `timeZone`, and not in `cron`".into());
        } else if !text.trim().starts_with('@') && text.split_whitespace().count() != 5 {
            return Err(format!("{text:?} does not have five fields; {form}"));
        }
        // Crontabs and CronJobs take `5/10` for `5-59/10`.
        let parser = CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed);
        let pattern = parser.sloppy_ranges(true).build().parse(&text).map_err(|cause| {
            let cause = cause.to_string();
            format!("{text:?} is not a cron expression ({}); {form}", cause.trim_end_matches('.'))
        })?;
        if pattern
            .find_next_occurrence(&jiff::civil::date(2000, 1, 1).at(0, 0, 0, 0), true)
            .is_err()
        {
            return Err(format!("{text:?} matches no date, so the rollout would never start"));
        }
        Ok(Self { text, pattern: Box::new(pattern) })
    }
}

impl From<Cron> for String {
    fn from(cron: Cron) -> Self {
        cron.text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_berlin(cron: &str) -> Result<ScheduleSpec, String> {
        serde_saphyr::from_str(&format!("{{cron: {cron:?}, timeZone: Europe/Berlin}}"))
            .map_err(|error| error.to_string())
    }

    fn starts(cron: &str, after: &str) -> Vec<String> {
        let schedule = in_berlin(cron).unwrap();
        let all = std::iter::successors(after.parse().ok(), |time| schedule.first_after(*time));
        all.skip(1).take(2).map(|time| schedule.show(time)).collect()
    }

    #[test]
    fn a_weekday_may_be_the_second_or_the_last_of_its_month() {
        let now = "2027-01-09T20:59:59.9Z";
        assert_eq!(
            starts("0 22 * * Sat#2", now),
            ["Sat 2027-01-09 22:00 CET", "Sat 2027-02-13 22:00 CET"]
        );
        assert_eq!(
            starts("0 22 * * sun#L", now),
            ["Sun 2027-01-31 22:00 CET", "Sun 2027-02-28 22:00 CET"]
        );
        assert_eq!(starts("@weekly", now)[0], "Sun 2027-01-10 00:00 CET");
    }

    #[test]
    fn a_skipped_or_repeated_hour_has_one_start_whenever_it_is_looked_for() {
        let schedule = in_berlin("30 2 * * *").unwrap();
        for (midnight, expected) in [
            ("2027-03-27T23:00:00Z", "Sun 2027-03-28 03:00 CEST"),
            ("2027-10-30T22:00:00Z", "Sun 2027-10-31 02:30 CEST"),
        ] {
            let midnight: Timestamp = midnight.parse().unwrap();
            let start = schedule.first_after(midnight).unwrap();
            assert_eq!(schedule.show(start), expected);
            for minute in 0..360 {
                let now = midnight + SignedDuration::from_mins(minute);
                assert_eq!(schedule.last_between(midnight, now), (start <= now).then_some(start));
                assert_eq!(
                    schedule.last_between(start.max(now), start + SignedDuration::from_hours(9)),
                    None
                );
            }
        }
    }

    #[test]
    fn of_many_missed_starts_only_the_last_is_found() {
        let now = "2027-06-15T10:00:30Z".parse().unwrap();
        for (cron, expected) in [
            ("* * * * *", "Tue 2027-06-15 12:00 CEST"),
            ("0 22 * * Sat#2", "Sat 2027-06-12 22:00 CEST"),
            ("0 0 29 2 *", "Thu 2024-02-29 00:00 CET"),
        ] {
            let schedule = in_berlin(cron).unwrap();
            let last = schedule.last_between(Timestamp::UNIX_EPOCH, now).unwrap();
            assert_eq!(schedule.show(last), expected);
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (cron, expected) in [
            ("0 0 22 * * Sat", "five fields"),
            ("", "five fields"),
            ("0 25 * * *", "not a cron expression"),
            ("0 22 * * Sat#6", "not a cron expression"),
            ("*/0 * * * *", "not a cron expression"),
            ("0 22 * * é", "not a cron expression"),
            ("@reboot", "not a cron expression"),
            ("0 0 30 2 *", "matches no date"),
            ("CRON_TZ=UTC 0 22 * * *", "under `timeZone`"),
        ] {
            let error = in_berlin(cron).unwrap_err();
            assert!(error.contains(expected), "{cron}: {error}");
        }
    }
}
