//! What kind of place an address is. Pure: no DNS, no sockets, no policy.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Public,
    Loopback,
    Private,
    LinkLocal,
    CarrierNat,
    Multicast,
    Reserved,
    Unspecified,
    /// A cloud's instance metadata service, which hands out credentials. Nothing can allow it.
    Metadata,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Public => "a public address",
            Self::Loopback => "a loopback address",
            Self::Private => "a private address",
            Self::LinkLocal => "a link-local address",
            Self::CarrierNat => "a carrier-grade NAT address",
            Self::Multicast => "a multicast address",
            Self::Reserved => "a reserved address",
            Self::Unspecified => "an unspecified address",
            Self::Metadata => "a cloud metadata address",
        })
    }
}

// In both tables the first match wins, so metadata services stand before the ranges that hold them.
const V4: &[([u8; 4], u32, Verdict)] = &[
    ([169, 254, 169, 254], 32, Verdict::Metadata), // most clouds
    ([169, 254, 170, 2], 32, Verdict::Metadata),   // AWS ECS
    ([169, 254, 170, 23], 32, Verdict::Metadata),  // AWS EKS
    ([169, 254, 0, 23], 32, Verdict::Metadata),    // Tencent
    ([169, 254, 42, 42], 32, Verdict::Metadata),   // Scaleway
    ([100, 100, 100, 200], 32, Verdict::Metadata), // Alibaba
    ([168, 63, 129, 16], 32, Verdict::Metadata),   // Azure
    ([192, 0, 0, 192], 32, Verdict::Metadata),     // Oracle
    ([0, 0, 0, 0], 8, Verdict::Unspecified),
    ([10, 0, 0, 0], 8, Verdict::Private),
    ([100, 64, 0, 0], 10, Verdict::CarrierNat),
    ([127, 0, 0, 0], 8, Verdict::Loopback),
    ([169, 254, 0, 0], 16, Verdict::LinkLocal),
    ([172, 16, 0, 0], 12, Verdict::Private),
    ([192, 0, 0, 0], 24, Verdict::Reserved),
    ([192, 0, 2, 0], 24, Verdict::Reserved),
    ([192, 88, 99, 0], 24, Verdict::Reserved),
    ([192, 168, 0, 0], 16, Verdict::Private),
    ([198, 18, 0, 0], 15, Verdict::Reserved),
    ([198, 51, 100, 0], 24, Verdict::Reserved),
    ([203, 0, 113, 0], 24, Verdict::Reserved),
    ([224, 0, 0, 0], 4, Verdict::Multicast),
    ([240, 0, 0, 0], 4, Verdict::Reserved),
];

const V6: &[([u16; 8], u32, Verdict)] = &[
    ([0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254], 128, Verdict::Metadata), // AWS
    ([0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x23], 128, Verdict::Metadata),  // AWS EKS
    ([0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254], 128, Verdict::Metadata),  // Google
    ([0xfd00, 0xc1, 0, 0, 0, 0, 0xa9fe, 0xa9fe], 128, Verdict::Metadata), // Oracle
    ([0xfd00, 0x42, 0, 0, 0, 0, 0, 0x42], 128, Verdict::Metadata),   // Scaleway
    ([0xfe80, 0, 0, 0, 0, 0, 0xa9fe, 0xa9fe], 128, Verdict::Metadata), // OpenStack
    ([0, 0, 0, 0, 0, 0, 0, 0], 128, Verdict::Unspecified),
    ([0, 0, 0, 0, 0, 0, 0, 1], 128, Verdict::Loopback),
    ([0xfc00, 0, 0, 0, 0, 0, 0, 0], 7, Verdict::Private),
    ([0xfe80, 0, 0, 0, 0, 0, 0, 0], 10, Verdict::LinkLocal),
    ([0xfec0, 0, 0, 0, 0, 0, 0, 0], 10, Verdict::Private),
    ([0xff00, 0, 0, 0, 0, 0, 0, 0], 8, Verdict::Multicast),
    // Mapped and NAT64 addresses are as good as the IPv4 address inside.
    ([0, 0, 0, 0, 0, 0xffff, 0, 0], 96, Verdict::Public),
    ([0x64, 0xff9b, 0, 0, 0, 0, 0, 0], 96, Verdict::Public),
    ([0x2001, 0, 0, 0, 0, 0, 0, 0], 23, Verdict::Reserved), // holds Teredo
    ([0x2001, 0xdb8, 0, 0, 0, 0, 0, 0], 32, Verdict::Reserved),
    ([0x3ffe, 0, 0, 0, 0, 0, 0, 0], 15, Verdict::Reserved),
    ([0x2000, 0, 0, 0, 0, 0, 0, 0], 3, Verdict::Public),
];

const METADATA_NAMES: &[&str] = &["metadata.google.internal", "metadata.goog", "instance-data.ec2.internal"];

pub fn classify(address: IpAddr) -> Verdict {
    match address {
        IpAddr::V4(address) => classify_v4(address),
        IpAddr::V6(address) => classify_v6(address),
    }
}

/// The verdict that a name carries by itself, whatever DNS says. It must be lower case, with no final dot.
pub fn classify_name(name: &str) -> Option<Verdict> {
    if name == "localhost" || name.ends_with(".localhost") {
        Some(Verdict::Loopback)
    } else {
        METADATA_NAMES.contains(&name).then_some(Verdict::Metadata)
    }
}

fn classify_v4(address: Ipv4Addr) -> Verdict {
    V4.iter()
        .find(|(base, prefix, _)| (u32::from_be_bytes(*base) ^ address.to_bits()).leading_zeros() >= *prefix)
        .map_or(Verdict::Public, |range| range.2)
}

fn classify_v6(address: Ipv6Addr) -> Verdict {
    let outer = V6
        .iter()
        .find(|(base, prefix, _)| (Ipv6Addr::from(*base).to_bits() ^ address.to_bits()).leading_zeros() >= *prefix)
        .map_or(Verdict::Reserved, |range| range.2);
    wrapped(address).map(classify_v4).fold(outer, |worst, inner| match (worst, inner) {
        (_, Verdict::Metadata) | (Verdict::Public, _) => inner,
        _ => worst,
    })
}

/// The IPv4 addresses that a translator or a tunnel would deliver this address to.
fn wrapped(address: Ipv6Addr) -> impl Iterator<Item = Ipv4Addr> {
    let v4 = |high: u16, low: u16| Some(Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)));
    let segments = address.segments();
    let by_prefix = match segments {
        // Compatible, mapped, translated; then NAT64.
        [0, 0, 0, 0, 0, 0 | 0xffff, a, b] | [0, 0, 0, 0, 0xffff, 0, a, b] | [0x64, 0xff9b, .., a, b] => {
            [v4(a, b), None]
        }
        [0x2002, a, b, ..] => [v4(a, b), None],                // 6to4
        [0x2001, 0, a, b, .., c, d] => [v4(a, b), v4(!c, !d)], // Teredo: server and client
        _ => [None, None],
    };
    let isatap = match segments {
        [.., 0 | 0x200, 0x5efe, a, b] => v4(a, b),
        _ => None,
    };
    by_prefix.into_iter().chain([isatap]).flatten()
}
