//! Who may take a host that a rollout has left out of service.
//!
//! No other rollout puts a failed or quarantined host back in service. The rollout that left it so may try again
//! or roll back, and any rollout may remove it.

use crate::rollout::{Header, Task, Turn};
use crate::spec::Method;
use crate::{Wait, World, imprint};

/// `holder` is the turn that has ended with the host's lease, if there is one.
pub(crate) fn check(
    run: &Header,
    turn: &Turn,
    holder: Option<(&Header, &Turn)>,
    world: &World<'_>,
) -> Result<(), Wait> {
    if turn.method == Method::Remove {
        return Ok(());
    }
    if let Some((other, failed)) = holder {
        let is_same_change = match &run.request {
            Some(request) => other.is_request_for(&request.change),
            None => other.name == run.name,
        };
        let would_stay_outside = failed.memory.out && !turn.todo.contains(&Task::Join);
        if !is_same_change || would_stay_outside {
            return Err(Wait::FailedIn(other.name.clone()));
        }
    }
    let Some((_, node)) = world.node_of(&turn.host) else { return Ok(()) };
    // Our cordon names its rollout. A person's cordon does not, so then the person must name the node.
    let cordoned_by = node.annotations.get(imprint::OWN_CORDON);
    let is_ours = cordoned_by.map_or(turn.named, |by| by == run.name.as_str());
    if imprint::is_quarantined(node) && node.unschedulable && !is_ours {
        return Err(Wait::Quarantined);
    }
    Ok(())
}
