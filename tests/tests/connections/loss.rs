//! Both ends reach the right state, and see each event once, whatever happens to the messages.

use std::time::Duration;

use softrnic_verbs::CmId;
use softrnic_verbs::cm::CmEventKind::{self, *};
use softrnic_verbs::cm::PortSpace;

use crate::bench::{Process, faults, pair_with, param};

/// What the two programs do.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Story {
    ClientDisconnects,
    ServerDisconnects,
    BothDisconnect,
    ClientDestroys,
    ServerIsSlow,
    ClientIsSlow,
    ServerRejects,
    ClientRejects,
    NoListener,
    Lookup,
    LookupRejected,
}
use Story::*;

const STORIES: [Story; 11] = [
    ClientDisconnects,
    ServerDisconnects,
    BothDisconnect,
    ClientDestroys,
    ServerIsSlow,
    ClientIsSlow,
    ServerRejects,
    ClientRejects,
    NoListener,
    Lookup,
    LookupRejected,
];

/// Longer than all retries together, so that only a receipt keeps the peer waiting.
const SLOW: Duration = Duration::from_secs(30);

type Log = Vec<(CmEventKind, i32)>;

/// The server's and the client's events.
fn expected(story: Story) -> [Log; 2] {
    let whole = [(ConnectRequest, 0), (Established, 0), (Disconnected, 0), (TimewaitExit, 0)];
    let (request, response) = ((ConnectRequest, 0), (ConnectResponse, 0));
    match story {
        ClientDestroys => [whole.into(), vec![response]],
        ServerRejects => [vec![request], vec![(Rejected, 28)]],
        ClientRejects => [vec![request, (Rejected, 28)], vec![response]],
        NoListener => [vec![], vec![(Rejected, 8)]],
        Lookup => [vec![request], vec![(Established, 0)]],
        LookupRejected => [vec![request], vec![(Unreachable, 2)]],
        _ => [whole.into(), vec![response, (Disconnected, 0), (TimewaitExit, 0)]],
    }
}

/// Reacts to events until nothing is left to happen. Returns the server's new identifier.
fn settle(story: Story, sides: [&Process; 2], logs: &mut [Log; 2]) -> Option<CmId> {
    let mut passive = None;
    loop {
        let next = (0..2).find_map(|side| Some((side, sides[side].poll()?)));
        let Some((side, event)) = next else {
            if sides[0].fabric.step() {
                continue;
            }
            return passive;
        };
        let (cm, id) = (sides[side].cm(), event.id);
        logs[side].push((event.kind, event.status));
        if let (ConnectRequest, ServerIsSlow) | (ConnectResponse, ClientIsSlow) =
            (event.kind, story)
        {
            sides[0].fabric.run_for(SLOW);
        }
        let outcome = match (event.kind, story) {
            (ConnectRequest, ServerRejects | LookupRejected) | (ConnectResponse, ClientRejects) => {
                cm.reject(id, b"no")
            }
            (ConnectRequest, _) => cm.accept(*passive.insert(id), &param(0x22, b"")),
            (ConnectResponse, _) => cm.establish(id),
            (Disconnected, _) => cm.disconnect(id),
            (Rejected, _) if story != NoListener => {
                assert_eq!(event.param.private_data[..3], *b"no\0");
                Ok(())
            }
            _ => Ok(()),
        };
        outcome.unwrap();
    }
}

/// Returns how many packets the server and the client sent.
fn play(story: Story, seed: u64, rules: [&[&str]; 2]) -> [u64; 2] {
    let (server, client) = pair_with(seed, &faults(rules[0]), &faults(rules[1]));
    let space =
        if matches!(story, Lookup | LookupRejected) { PortSpace::Udp } else { PortSpace::Tcp };
    if story != NoListener {
        server.listen_on(space, server.address(), 0);
    }
    let active = client.route_to(space, server.address());
    client.cm().connect(active, &param(0x11, b"")).unwrap();
    let mut logs = Default::default();
    let passive = settle(story, [&server, &client], &mut logs);
    if let ServerDisconnects | BothDisconnect = story {
        server.cm().disconnect(passive.unwrap()).unwrap();
    }
    match story {
        ClientDestroys => client.cm().destroy_id(active).unwrap(),
        ServerDisconnects => {}
        _ => client.cm().disconnect(active).unwrap(),
    }
    settle(story, [&server, &client], &mut logs);
    assert_eq!(logs, expected(story), "{story:?} with seed {seed} and the faults {rules:?}");
    [server, client].map(|side| side.device.counters().packets_sent)
}

#[test]
fn any_single_message_may_be_lost_repeated_or_late() {
    let mut cases = 0;
    for story in STORIES {
        for (side, sent) in play(story, 0, [&[], &[]]).into_iter().enumerate() {
            for nth in 1..=sent {
                for action in ["drop", "duplicate", "delay=3s"] {
                    let rule = format!("{action},dir=out,nth={nth}");
                    let mut rules: [&[&str]; 2] = [&[], &[]];
                    let own = [rule.as_str()];
                    rules[side] = &own;
                    play(story, 0, rules);
                    cases += 1;
                }
            }
        }
    }
    assert_eq!(cases, 3 * 53);
}

#[test]
fn messages_survive_random_loss_duplication_and_reordering() {
    let rules = ["drop=20%,dir=out", "duplicate=10%,dir=out", "delay=10%,by=1500ms,dir=out"];
    for seed in 0..40 {
        for story in STORIES {
            play(story, seed, [&rules, &rules]);
        }
    }
}
