//! The attributes of a device, in the kernel's formats.

use std::path::Path;

use softrnic_verbs::{DeviceAttr, GidEntry, GidType, PortAttr, Transport, Verbs};

use super::CLASS;
use crate::boundary::{Failure, Result};
use crate::devices::{self, Listed};

const PORT: u8 = 1;

type Format = fn(&DeviceAttr, &PortAttr) -> String;

/// The files that every device has, by their path in its directory.
const FILES: [(&str, Format); 15] = [
    ("board_id", |_, _| "softrnic".into()),
    ("fw_ver", |device, _| device.fw_version.clone()),
    ("node_desc", |_, _| "softrnic".into()),
    ("node_guid", |device, _| groups(&device.node_guid.to_be_bytes())),
    ("sys_image_guid", |device, _| groups(&device.node_guid.to_be_bytes())),
    ("node_type", |device, _| {
        if device.transport == Transport::Iwarp { "4: RNIC" } else { "1: CA" }.into()
    }),
    ("device/numa_node", |_, _| "-1".into()),
    ("device/vendor", |device, _| format!("{:#06x}", device.vendor_id & 0xffff)),
    ("device/device", |device, _| format!("{:#06x}", device.vendor_part_id & 0xffff)),
    ("ports/1/state", |_, port| if port.active { "4: ACTIVE" } else { "1: DOWN" }.into()),
    ("ports/1/phys_state", |_, port| if port.active { "5: LinkUp" } else { "3: Disabled" }.into()),
    ("ports/1/link_layer", |_, _| "Ethernet".into()),
    ("ports/1/rate", |_, _| "25 Gb/sec (1X EDR)".into()),
    ("ports/1/lid", |_, port| format!("{:#x}", port.lid)),
    ("ports/1/lid_mask_count", |_, _| "0".into()),
];

const GIDS: &str = "ports/1/gids";
const GID_TYPES: &str = "ports/1/gid_attrs/types";
const GID_INTERFACES: &str = "ports/1/gid_attrs/ndevs";
const PKEYS: &str = "ports/1/pkeys";

/// Hexadecimal in groups of two bytes.
fn groups(bytes: &[u8]) -> String {
    let groups: Vec<_> =
        bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1])).collect();
    groups.join(":")
}

fn interface(device: &Listed) -> &str {
    device.config.netdev.as_deref().unwrap_or("lo")
}

/// The paths in a device's directory. Those of empty directories end with a slash.
pub(super) fn list(device: &Listed) -> Result<Vec<String>> {
    let port = device.inspect()?.query_port(PORT)?;
    let mut paths: Vec<_> = FILES.iter().map(|(path, _)| path.to_string()).collect();
    for table in [GIDS, GID_TYPES, GID_INTERFACES] {
        paths.extend((0..port.gid_table_len).map(|index| format!("{table}/{index}")));
    }
    paths.extend((0..port.pkey_table_len).map(|index| format!("{PKEYS}/{index}")));
    paths.push(format!("device/net/{}/", interface(device)));
    Ok(paths)
}

/// The value of the attribute at the absolute `path`; `None` if there is no such attribute.
pub(super) fn read(path: &Path) -> Result<Option<String>> {
    for device in devices::all()? {
        let device = device.object()?;
        if let Ok(inside) = path.strip_prefix(Path::new(CLASS).join(&device.config.name)) {
            return value(device, &*device.inspect()?, inside.to_str().unwrap_or_default());
        }
    }
    Ok(None)
}

fn value(device: &Listed, verbs: &dyn Verbs, path: &str) -> Result<Option<String>> {
    let port = verbs.query_port(PORT)?;
    if let Some((_, format)) = FILES.iter().find(|(name, _)| *name == path) {
        return Ok(Some(format(&verbs.query_device()?, &port)));
    }
    let Some((table, Ok(index))) =
        path.rsplit_once('/').map(|(table, index)| (table, index.parse::<u16>()))
    else {
        return Ok(None);
    };
    if table == PKEYS && index < port.pkey_table_len {
        return Ok(Some(format!("{:#06x}", verbs.query_pkey(PORT, index)?)));
    }
    if u32::from(index) >= port.gid_table_len {
        return Ok(None);
    }
    Ok(Some(match (table, verbs.query_gid(PORT, index.into())?) {
        (GIDS, entry) => groups(&entry.unwrap_or_default().gid.0),
        (GID_TYPES | GID_INTERFACES, None) => return Err(Failure::answer(libc::EINVAL)),
        (GID_TYPES, Some(GidEntry { gid_type: GidType::RoceV2, .. })) => "RoCE v2".into(),
        (GID_TYPES, _) => "IB/RoCE v1".into(),
        (GID_INTERFACES, _) => interface(device).into(),
        _ => return Ok(None),
    }))
}
