//! The parsers. Whatever one accepts must be emitted in a form that means the same.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use softrnic_netdev::capture::tcp;
use softrnic_netdev::fault::Rule;
use softrnic_rxe::config::{Config, Setting};
use softrnic_wire::envelope::Envelope;
use softrnic_wire::ethernet::Ethernet;
use softrnic_wire::icrc;
use softrnic_wire::iwarp::{
    AtomicRequest, AtomicResponse, Deframer, Framing, ReadRequest, Segment, Setup, Terminate,
};
use softrnic_wire::mad::cm::Message;
use softrnic_wire::mad::{IpHeader, MAD_LEN, Mad};
use softrnic_wire::roce::Headers;

/// Ethernet, IP, UDP, TCP and the RoCE headers. Each layer also gets the whole input, since a
/// fuzzer seldom gets past a checksum.
pub fn roce(input: &[u8]) {
    if let Ok((header, packet)) = Ethernet::parse(input) {
        assert_eq!([&header.to_bytes(), packet].concat(), input);
        ip_packet(packet);
    }
    ip_packet(input);
    roce_body(input);
}

fn ip_packet(packet: &[u8]) {
    icrc::verify(packet);
    tcp::verify(packet);
    tcp::Segment::parse(packet);
    let Ok(opened) = Envelope::parse(packet) else { return };
    opened.grh();
    let mut again = opened.packet.to_vec();
    opened.envelope.emit(&mut again);
    let reopened = Envelope::parse(&again).unwrap();
    assert_eq!((reopened.envelope, reopened.body), (opened.envelope, opened.body));
    roce_body(opened.body);
}

fn roce_body(body: &[u8]) {
    let Ok((headers, data)) = Headers::parse(body) else { return };
    let mut again = vec![0; headers.body_len(data.len())];
    headers.emit(&mut again, data.len()).copy_from_slice(data);
    assert_eq!(Headers::parse(&again).unwrap(), (headers, data));
}

/// Management datagrams and the connection manager's messages.
pub fn mad(input: &[u8]) {
    assert_eq!(Mad::parse(input).is_ok(), input.len() == MAD_LEN);
    let mut padded = input.to_vec();
    padded.resize(MAD_LEN, 0);
    let mad = Mad::parse(&padded).unwrap();
    assert_eq!(Mad::parse(&mad.to_bytes()).unwrap(), mad);
    if let Ok(message) = Message::parse(&mad) {
        assert_eq!(Message::parse(&message.to_mad(0)).unwrap(), message);
    }
    if let Ok((header, _)) = IpHeader::parse(input) {
        assert_eq!(IpHeader::parse(&header.to_bytes()).unwrap().0, header);
    }
}

/// MPA, DDP and RDMAP. The first byte chooses the framing, and where the stream is cut.
pub fn iwarp(input: &[u8]) {
    let Some((&choice, stream)) = input.split_first() else { return };
    if let Ok(setup) = Setup::parse(stream) {
        assert_eq!(Setup::parse(&setup.to_bytes()).unwrap(), setup);
    }
    segment(stream);
    let framing = Framing { crc: choice & 1 != 0, markers: choice & 2 != 0 };
    let whole = deframe(framing, stream, usize::MAX);
    assert_eq!(deframe(framing, stream, 1 + usize::from(choice >> 2)), whole);
    whole.iter().for_each(|(ulpdu, ..)| segment(ulpdu));
}

fn deframe(framing: Framing, stream: &[u8], read_len: usize) -> Vec<(Vec<u8>, bool, bool)> {
    let (mut deframer, mut found) = (Deframer::new(framing), Vec::new());
    for mut read in stream.chunks(read_len) {
        while let Some(fpdu) = deframer.next(&mut read) {
            found.push((fpdu.ulpdu.to_vec(), fpdu.crc_ok, fpdu.markers_ok));
        }
    }
    found
}

fn segment(ulpdu: &[u8]) {
    let Segment { header, payload } = match Segment::parse(ulpdu) {
        Ok(segment) => segment,
        Err(cause) => {
            let complaint = Terminate::about(cause, ulpdu).to_bytes();
            return assert_eq!(Terminate::parse(&complaint).unwrap().cause, cause);
        }
    };
    let mut again = vec![0; header.wire_len()];
    header.emit(&mut again);
    again.extend(payload);
    assert_eq!(Segment::parse(&again).unwrap().header, header);
    if let Ok(request) = ReadRequest::parse(payload) {
        assert_eq!(ReadRequest::parse(&request.to_bytes()).unwrap(), request);
    }
    if let Ok(request) = AtomicRequest::parse(payload) {
        assert_eq!(AtomicRequest::parse(&request.to_bytes()).unwrap(), request);
    }
    if let Ok(response) = AtomicResponse::parse(payload) {
        assert_eq!(AtomicResponse::parse(&response.to_bytes()).unwrap(), response);
    }
    if let Ok(terminate) = Terminate::parse(payload) {
        terminate.offender();
        assert_eq!(Terminate::parse(&terminate.to_bytes()).unwrap().cause, terminate.cause);
    }
}

/// What users write: fault rules, and the variables, one to a line.
pub fn settings(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    if let Ok(rule) = text.parse::<Rule>() {
        assert_eq!(rule.to_string().parse::<Rule>().unwrap().action(), rule.action());
    }
    let line = |setting: Setting| input.split(|&byte| byte == b'\n').nth(setting as usize);
    let value = |setting| line(setting).map(|line| OsStr::from_bytes(line).into());
    if let Ok(devices) = Config::from_settings(value) {
        let variables = Config::to_env(&devices);
        let again = Config::from_settings(|setting| Some(variables[setting as usize].1.clone()));
        assert_eq!(again.unwrap(), devices);
    }
}
