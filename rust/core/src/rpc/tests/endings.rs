//! Every request ends exactly once. `Caller::finish` consumes the caller, so twice cannot happen; these tests look
//! for never, for the wrong ending, and for an untrue `sent`.

use std::sync::Barrier;
use std::thread;

use proptest::prelude::*;

use super::*;

#[derive(Debug, Clone, Copy)]
enum Step {
    Request {
        in_turn: bool,
    },
    /// A request that is already due, so that the timer races the steps that follow.
    Overdue {
        in_turn: bool,
    },
    /// Answers one of the requests that have left, perhaps not for the first time.
    Reply(usize),
    Cancel(usize),
    /// Lets the timer win.
    AwaitDeadlines,
    Stall,
    Flush,
    End,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        8 => any::<bool>().prop_map(|in_turn| Step::Request { in_turn }),
        4 => any::<bool>().prop_map(|in_turn| Step::Overdue { in_turn }),
        8 => (0..64_usize).prop_map(Step::Reply),
        4 => (0..64_usize).prop_map(Step::Cancel),
        2 => Just(Step::AwaitDeadlines),
        2 => Just(Step::Stall),
        2 => Just(Step::Flush),
        1 => Just(Step::End),
    ];
    prop::collection::vec(step, 1..40)
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Cause {
    Reply,
    Cancel,
    Deadline,
    End,
}

/// Why the call ended, and whether it claims to have left. Checks that a reply is the call's own.
fn ending_of(call: &Pending) -> (Cause, Option<bool>) {
    match call.wait() {
        None => (Cause::Cancel, None),
        Some(Ok(reply)) => {
            assert_eq!(reply.json, json!({"for": call.id}).to_string());
            (Cause::Reply, None)
        }
        Some(Err(Failure::TimedOut { sent, .. })) => (Cause::Deadline, Some(sent)),
        Some(Err(Failure::Lost { sent, .. })) => (Cause::End, Some(sent)),
        Some(Err(other)) => panic!("{other:?}"),
    }
}

struct Tracked {
    call: Pending,
    overdue: bool,
    /// The first step that should have ended it.
    expected: Option<Cause>,
    actual: Option<(Cause, Option<bool>)>,
}

fn play(pair: &Pair, steps: Vec<Step>) -> Vec<Tracked> {
    let mut calls: Vec<Tracked> = Vec::new();
    for step in steps.into_iter().chain([Step::End]) {
        match step {
            Step::Request { in_turn } | Step::Overdue { in_turn } => {
                let overdue = matches!(step, Step::Overdue { .. });
                let deadline = if overdue { Deadline::FromNow(Duration::ZERO) } else { Deadline::FromSending(LONG) };
                let expected = pair.connection.ending().map(|_| Cause::End);
                calls.push(Tracked { call: pair.request(deadline, in_turn), overdue, expected, actual: None });
            }
            Step::Reply(pick) => {
                if let Some(&id) = pair.requests().iter().cycle().nth(pick) {
                    pair.reply(id);
                    calls[id as usize - 1].expected.get_or_insert(Cause::Reply);
                }
            }
            Step::Cancel(pick) => {
                if let Some(index) = pick.checked_rem(calls.len()) {
                    pair.connection.cancel(calls[index].call.id);
                    calls[index].expected.get_or_insert(Cause::Cancel);
                }
            }
            Step::AwaitDeadlines => {
                for tracked in calls.iter_mut().filter(|tracked| tracked.overdue) {
                    tracked.expected.get_or_insert(Cause::Deadline);
                    tracked.actual.get_or_insert_with(|| ending_of(&tracked.call));
                }
            }
            Step::Stall => pair.stall(),
            Step::Flush => pair.flush(),
            Step::End => {
                pair.connection.end(Ending::default());
                calls.iter_mut().for_each(|tracked| _ = tracked.expected.get_or_insert(Cause::End));
            }
        }
    }
    calls.iter_mut().for_each(|tracked| _ = tracked.actual.get_or_insert_with(|| ending_of(&tracked.call)));
    calls
}

proptest! {
    #![proptest_config(ProptestConfig { max_shrink_time: 5000, ..seeded() })]

    #[test]
    fn whatever_comes_first_ends_a_request(steps in steps()) {
        let pair = Pair::new();
        let calls = play(&pair, steps);
        // Anything that was not taken back leaves now.
        pair.flush();
        let (requests, cancellations) = (pair.requests(), pair.cancellations());
        for Tracked { call, overdue, expected, actual } in calls {
            let (cause, sent) = actual.unwrap();
            let times = |ids: &[u64]| ids.iter().filter(|id| **id == call.id).count();
            prop_assert!(Some(cause) == expected || overdue && cause == Cause::Deadline, "{}: {cause:?}", call.id);
            prop_assert!(times(&requests) <= usize::from(sent != Some(false)), "{} left", call.id);
            let taken_back = matches!(cause, Cause::Cancel | Cause::Deadline) && sent != Some(false);
            prop_assert!(times(&cancellations) <= usize::from(taken_back), "{} was announced", call.id);
        }
    }
}

#[test]
fn requests_end_when_threads_race_to_end_them() {
    for _ in 0..100 {
        let (pair, start) = (Pair::new(), Barrier::new(4));
        let request = |n: u64| pair.request(Deadline::FromNow(Duration::from_micros(n * 20)), n.is_multiple_of(2));
        let mut calls: Vec<_> = (0..16).map(request).collect();
        let racers: [&(dyn Fn() + Sync); 3] = [
            &|| (1..=32).for_each(|id| pair.reply(id)),
            &|| (1..=32).rev().for_each(|id| pair.connection.cancel(id)),
            &|| pair.connection.end(Ending::default()),
        ];
        thread::scope(|scope| {
            for racer in racers {
                scope.spawn(|| {
                    start.wait();
                    racer();
                });
            }
            start.wait();
            calls.extend((0..16).map(request));
        });
        for call in &calls {
            assert!(ending_of(call).1 != Some(false) || !pair.requests().contains(&call.id));
        }
    }
}

#[test]
fn the_end_says_of_each_call_whether_it_left() {
    let pair = Pair::new();
    let (left, awaiting_turn) = (pair.in_turn(Deadline::Never), pair.in_turn(Deadline::Never));
    pair.stall();
    let queued = pair.call();
    pair.connection.end(Ending::default());
    let late = pair.call();
    pair.flush();
    for (call, sent) in [(left, true), (awaiting_turn, false), (queued, false), (late, false)] {
        assert_eq!(ending_of(&call), (Cause::End, Some(sent)), "{}", call.id);
    }
    assert_eq!((pair.requests(), pair.cancellations()), (vec![1], vec![]));
}

#[test]
fn the_first_ending_stands_and_only_close_shuts_the_wire() {
    let pair = Pair::new();
    pair.connection.end(Ending { exit_status: Some(3), ..Ending::default() });
    assert!(!pair.wire.lock().closed);
    pair.connection.close();
    assert!(pair.wire.lock().closed);
    assert!(matches!(pair.call().failure(), Failure::Lost { ending, .. } if ending.exit_status == Some(3)));
}
