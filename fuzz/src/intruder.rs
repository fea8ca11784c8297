//! A simulated device, and a peer that sends it whatever it likes.

use std::net::IpAddr;

use arbitrary::{Arbitrary, Unstructured};
use softrnic_netdev::memory::MemoryLink;
use softrnic_netdev::{BLOCK_SIZE, Link, Time};
use softrnic_rxe::config::{Check, Config};
use softrnic_rxe::sim::{Fabric, SimulatedHost};
use softrnic_verbs::Qpn;
use softrnic_verbs::safe::Device;
use softrnic_wire::envelope::Envelope;
use softrnic_wire::icrc;
use softrnic_wire::roce::Headers;

/// Bounds the time that one input takes.
const MAX_STEPS: usize = 64;

/// The steps that an input describes.
pub(crate) fn steps<'a, T: Arbitrary<'a>>(input: &'a [u8]) -> impl Iterator<Item = T> {
    let mut rest = Unstructured::new(input);
    std::iter::from_fn(move || if rest.is_empty() { None } else { rest.arbitrary().ok() })
        .take(MAX_STEPS)
}

pub(crate) struct Intruder {
    pub(crate) victim: Device,
    pub(crate) victim_address: IpAddr,
    pub(crate) address: IpAddr,
    /// A QP number whose packets come to the intruder.
    pub(crate) qpn: Qpn,
    fabric: Fabric,
    victim_host: SimulatedHost,
    link: MemoryLink,
}

impl Intruder {
    pub(crate) fn new() -> Self {
        let fabric = Fabric::new(0);
        let (victim_host, host) = (fabric.add_host(), fabric.add_host());
        let device = fabric.open(victim_host, &Config { check: Check::Off, ..Config::default() });
        let mut link = fabric.attach(host);
        Self {
            victim: Device::new(device.unwrap().context().unwrap()),
            victim_address: victim_host.ipv4.into(),
            address: host.ipv4.into(),
            qpn: Qpn::new(u32::from(link.host().claim_block().unwrap()) * BLOCK_SIZE),
            fabric,
            victim_host,
            link,
        }
    }

    pub(crate) fn send(&self, headers: &Headers, data: &[u8]) {
        let mut body = vec![0; headers.body_len(data.len())];
        headers.emit(&mut body, data.len()).copy_from_slice(data);
        self.send_body(&body);
    }

    /// Sends a UDP payload, with the right ICRC over its last four bytes.
    pub(crate) fn send_body(&self, body: &[u8]) {
        let envelope = Envelope {
            source: self.address,
            destination: self.victim_address,
            source_port: 0xc000,
            traffic_class: 0,
            hop_limit: 64,
            flow_label: 0,
            ip_id: 0,
        };
        let mut packet = [&vec![0; envelope.header_len()], body].concat();
        envelope.emit(&mut packet);
        icrc::seal(&mut packet);
        self.fabric.inject(self.victim_host, &packet);
    }

    /// Lets up to `events` things happen, timeouts too, and shows what the victim sends, all of
    /// which must be well formed. False if the victim has nothing left to do.
    pub(crate) fn listen(&mut self, events: usize, mut heard: impl FnMut(Headers, &[u8])) -> bool {
        (0..events).all(|_| {
            let is_busy = self.fabric.step();
            self.link.receive(Time::default() + self.fabric.now(), usize::MAX, &mut |arrival| {
                assert!(icrc::verify(arrival.packet));
                let body = Envelope::parse(arrival.packet).unwrap().body;
                let (headers, data) = Headers::parse(body).unwrap();
                heard(headers, data);
            });
            is_busy
        })
    }
}
