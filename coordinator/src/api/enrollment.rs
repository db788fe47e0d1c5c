//! The one call that needs no certificate, and the limit on how often it may fail.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use noderoll_proto::v1::{EnrolRequest, EnrolResponse, enrolment_server::Enrolment};
use parking_lot::Mutex;
use tonic::{Code, Request, Response, Status};

use super::Api;

pub const LARGEST_REQUEST: usize = 64 << 10;
/// The limit is for each address. Successes do not count, so a whole cluster may enroll from behind
/// one router.
const MOST_FAILURES: u32 = 30;
const COUNTED_FOR: Duration = Duration::from_secs(60);

pub struct EnrollmentLimiter {
    api: Api,
    /// This holds the start of the current window, and each address's failures in it.
    failures: Mutex<(Instant, HashMap<Option<IpAddr>, u32>)>,
}

impl EnrollmentLimiter {
    pub fn new(api: Api) -> Self {
        Self { api, failures: Mutex::new((Instant::now(), HashMap::new())) }
    }

    fn has_failed_too_often(&self, from: Option<IpAddr>) -> bool {
        let mut failures = self.failures.lock();
        if failures.0.elapsed() > COUNTED_FOR {
            *failures = (Instant::now(), HashMap::new());
        }
        failures.1.get(&from).is_some_and(|count| *count >= MOST_FAILURES)
    }
}

#[tonic::async_trait]
impl Enrolment for EnrollmentLimiter {
    async fn enrol(
        &self,
        request: Request<EnrolRequest>,
    ) -> Result<Response<EnrolResponse>, Status> {
        let coordinator = Arc::clone(&self.api.0);
        let from = request.remote_addr().map(|it| it.ip());
        if self.has_failed_too_often(from) {
            return Err(Status::failed_precondition(format!(
                "{MOST_FAILURES} enrolments from this address have failed; try again in a minute"
            )));
        }
        let answer =
            self.api.complete(async move { coordinator.enroll(request.into_inner()).await }).await;
        if let Err(refusal) = answer.as_ref().map_err(Status::code)
            && refusal != Code::Internal
        {
            *self.failures.lock().1.entry(from).or_default() += 1;
        }
        answer
    }
}
