//! One frame, and the way through its link layer.

use softrnic_wire::ethernet::{HEADER_LEN, IPV4, IPV6};

const VLAN_TAGS: [u16; 3] = [0x8100, 0x88a8, 0x9100];

pub(in crate::cli::decode) struct Frame<'a> {
    /// From 1, as Wireshark counts.
    pub number: u64,
    /// Seconds since the first frame.
    pub time: f64,
    pub link_type: u16,
    /// On the wire, which may be more than `data` holds.
    pub length: u64,
    pub data: &'a [u8],
    /// Safe to print.
    pub comments: Vec<String>,
}

impl<'a> Frame<'a> {
    /// Where the link's header has its EtherType, if anywhere, and how long the header is.
    fn layout(&self) -> Option<(Option<usize>, usize)> {
        Some(match self.link_type {
            1 => (Some(12), HEADER_LEN),
            // Linux cooked, versions 1 and 2.
            113 => (Some(14), 16),
            276 => (Some(0), 20),
            // BSD's loopback.
            0 | 108 => (None, 4),
            // Bare IP.
            12 | 101 | 228 | 229 => (None, 0),
            _ => return None,
        })
    }

    pub(in crate::cli::decode) fn has_known_link(&self) -> bool {
        self.layout().is_some()
    }

    pub(in crate::cli::decode) fn ip_packet(&self) -> Option<&'a [u8]> {
        let word = |at: usize| Some(u16::from_be_bytes(*self.data.get(at..)?.first_chunk()?));
        let (type_at, mut start) = self.layout()?;
        if let Some(at) = type_at {
            let mut ether_type = word(at)?;
            while VLAN_TAGS.contains(&ether_type) {
                ether_type = word(start + 2)?;
                start += 4;
            }
            if ether_type != IPV4 && ether_type != IPV6 {
                return None;
            }
        }
        self.data.get(start..)
    }
}
