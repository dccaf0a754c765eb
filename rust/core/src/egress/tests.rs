//! Nothing here opens a socket or asks DNS.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn egress(allowed: &[&str]) -> Egress {
    Egress::new(&allowed.iter().map(ToString::to_string).collect::<Vec<_>>(), &[]).unwrap()
}

fn check(allowed: &[&str], url: &str) -> Result<(), Refusal> {
    egress(allowed).check(&Target::parse(url)?.origin)
}

fn wrappings(address: Ipv4Addr) -> [Ipv6Addr; 8] {
    let (a, b) = ((address.to_bits() >> 16) as u16, address.to_bits() as u16);
    [
        [0, 0, 0, 0, 0, 0xffff, a, b],
        [0x64, 0xff9b, 0, 0, 0, 0, a, b],
        [0x2002, a, b, 0, 0, 0, 0, 1],
        [0x2606, 0x4700, 0, 0, 0, 0x5efe, a, b],
        [0, 0, 0, 0, 0, 0, a, b],
        [0, 0, 0, 0, 0xffff, 0, a, b],
        [0x64, 0xff9b, 1, 0, 0, 0, a, b],
        [0x2001, 0, 0x808, 0x808, 0, 0, !a, !b],
    ]
    .map(Ipv6Addr::from)
}

#[test]
fn ranges_and_their_edges() {
    use Verdict::*;
    let table = [
        (Public, "8.8.8.8 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 198.20.0.0"),
        (Public, "223.255.255.255 2606:4700::1111 2001:4860::8888 ::ffff:8.8.8.8 64:ff9b::808:808 2002:808:808::1"),
        (Loopback, "127.0.0.1 127.255.255.255 ::1 ::ffff:127.0.0.1 64:ff9b::7f00:1 2002:7f00:1::"),
        (Private, "10.0.0.0 172.16.0.0 172.31.255.255 192.168.255.255 fc00:: fdff::1 fec0::1"),
        (LinkLocal, "169.254.0.1 fe80::1 febf::1"),
        (CarrierNat, "100.64.0.0 100.127.255.255"),
        (Multicast, "224.0.0.1 239.255.255.255 ff02::1"),
        (Reserved, "240.0.0.0 255.255.255.255 192.0.2.1 198.19.255.255 2001:db8::1 2001::1 ::8.8.8.8 100::1 4000::1"),
        (Unspecified, "0.0.0.0 0.1.2.3 ::"),
        (Metadata, "169.254.169.254 100.100.100.200 168.63.129.16 fd00:ec2::254"),
    ];
    for (verdict, addresses) in table {
        for address in addresses.split(' ') {
            assert_eq!(classify(address.parse().unwrap()), verdict, "{address}");
        }
    }
}

#[test]
fn metadata_cannot_be_allowed_or_disguised() {
    let metadata = Ipv4Addr::new(169, 254, 169, 254);
    let hosts = wrappings(metadata).map(|address| format!("[{address}]"));
    for host in hosts.iter().map(String::as_str).chain(["169.254.169.254", "Metadata.Google.Internal."]) {
        let refusal = check(&["0.0.0.0/0", "::/0", host], &format!("http://{host}/")).unwrap_err();
        assert!(refusal.0.contains("metadata address; no option"), "{refusal}");
    }
}

#[test]
fn an_allowance_lifts_only_what_it_names() {
    for (entry, url, allowed) in [
        ("127.0.0.1", "http://127.0.0.1:9/", true),
        ("127.0.0.1", "http://127.0.0.2/", false),
        ("127.0.0.1", "http://localhost/", true),
        ("localhost", "http://LOCALHOST./", true),
        ("localhost", "http://127.0.0.1/", false),
        ("localhost", "http://a.localhost/", false),
        ("localhost:8000", "http://localhost:8000/", true),
        ("localhost:8000", "http://localhost:8001/", false),
        ("10.1.0.0/16", "https://10.1.2.3/", true),
        ("10.1.0.0/16", "https://10.2.0.1/", false),
        ("10.0.0.1:443", "https://10.0.0.1/", true),
        ("::1", "http://[::1]:9/", true),
        ("[::1]:9", "http://[::1]:9/", true),
        ("[::1]:9", "http://[::1]:10/", false),
    ] {
        assert_eq!(check(&[entry], url).is_ok(), allowed, "{entry} and {url}");
    }
}

#[test]
fn bad_options_are_errors() {
    for entry in ["", "*", "*.corp", "http://localhost", "10.0.0.0/33", "localhost:port", "a b"] {
        assert!(Egress::new(&[entry.to_owned()], &[]).is_err(), "{entry}");
    }
    for addresses in [vec![], vec!["other.example".to_owned()]] {
        assert!(Egress::new(&[], &[("mcp.example".to_owned(), addresses)]).is_err());
    }
}

#[test]
fn ambiguous_urls_are_refused_without_being_quoted() {
    for url in
        ["http://a.example\\@hush/", "http://a.exa\tmple/hush", "http://a.example/\nhush", "file:///hush", "hush"]
    {
        assert!(!check(&[], url).unwrap_err().0.contains("hush"), "{url}");
    }
}

/// Uniform addresses are nearly all public, so start many inside or beside the special ranges.
fn any_v4() -> impl Strategy<Value = Ipv4Addr> {
    let starts = [[10, 0], [100, 64], [127, 0], [169, 254], [172, 16], [172, 32], [192, 0], [192, 168], [198, 18]];
    let near = (prop::sample::select(starts.to_vec()), any::<[u8; 2]>()).prop_map(|([a, b], [c, d])| [a, b, c, d]);
    prop_oneof![any::<[u8; 4]>(), near].prop_map(Ipv4Addr::from)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn nothing_that_std_calls_special_is_public(v4 in any_v4(), v6: u128) {
        let special = v4.is_private() || v4.is_loopback() || v4.is_link_local() || v4.is_multicast()
            || v4.is_broadcast() || v4.is_documentation() || v4.is_unspecified();
        prop_assert!(!special || classify(v4.into()) != Verdict::Public);
        let v6 = Ipv6Addr::from(v6);
        let special = v6.is_multicast() || v6.is_unique_local() || v6.is_unicast_link_local();
        prop_assert!(!special || classify(v6.into()) != Verdict::Public);
    }

    #[test]
    fn wrapping_never_launders_an_address(address in any_v4()) {
        let verdict = classify(address.into());
        let wrapped = wrappings(address).map(|wrapped| classify(wrapped.into()));
        prop_assert_eq!(&wrapped[..4], &[verdict; 4]);
        prop_assert!(!wrapped[4..].contains(&Verdict::Public));
    }

    #[test]
    fn every_spelling_is_the_same_host(address in any_v4()) {
        let (bits, [a, b, c, d]) = (address.to_bits(), address.octets());
        let escaped: String = address.to_string().bytes().map(|byte| format!("%{byte:02x}")).collect();
        for spelling in [
            format!("{bits}"),
            format!("{bits:#x}"),
            format!("0{a:o}.0{b:o}.0{c:o}.0{d:o}"),
            format!("{a:#x}.{}", bits & 0xff_ffff),
            format!("{address}."),
            format!("{a}。{b}。{c}。{d}"),
            format!("[::ffff:{address}]"),
            format!("public.example@{address}"),
            escaped,
        ] {
            let target = Target::parse(&format!("http://{spelling}/")).unwrap();
            prop_assert_eq!(target.origin.host, Host::Address(address.into()), "{}", spelling);
        }
    }
}
