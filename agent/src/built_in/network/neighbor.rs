//! Asking a link who has an address, by ARP or by IPv6's neighbor discovery. A host that drops pings answers these.

use std::io::{ErrorKind, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use socket2::{Domain, Socket, Type};

const TRIES: usize = 3;
const WAIT: Duration = Duration::from_millis(300);
const ARP: u16 = 0x0806;
const IPV6: u16 = 0x86dd;
const ICMPV6: u8 = 58;
const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;

type Mac = [u8; 6];

/// Returns the hardware address of whoever answers. With no `sender`, the question leaves no trace in any cache.
pub async fn who_has(link: &str, target: IpAddr, sender: Option<IpAddr>) -> Result<Option<String>> {
    let name = link.to_owned();
    let answer = tokio::task::spawn_blocking(move || ask(&name, target, sender)).await?;
    let answer = answer.with_context(|| format!("cannot ask on {link} who has {target}"))?;
    Ok(answer.map(|mac| mac.map(|byte| format!("{byte:02x}")).join(":")))
}

fn ask(link: &str, target: IpAddr, sender: Option<IpAddr>) -> Result<Option<Mac>> {
    let mut ours = nix::ifaddrs::getifaddrs()?.filter(|it| it.interface_name == link);
    let place = ours.find_map(|it| it.address?.as_link_addr().copied()).context("it is gone")?;
    let mac = place.addr().context("it has no hardware address")?;
    let (protocol, question) = match (target, sender) {
        (IpAddr::V4(target), Some(IpAddr::V4(sender))) => (ARP, request(mac, sender, target)),
        (IpAddr::V4(target), _) => (ARP, request(mac, Ipv4Addr::UNSPECIFIED, target)),
        (IpAddr::V6(target), Some(IpAddr::V6(sender))) => (IPV6, solicitation(mac, sender, target)),
        (IpAddr::V6(target), _) => (IPV6, solicitation(mac, Ipv6Addr::UNSPECIFIED, target)),
    };
    let mut socket =
        Socket::new(Domain::PACKET, Type::RAW, Some(i32::from(protocol.to_be()).into()))?;
    nix::sys::socket::bind(socket.as_raw_fd(), &place)?;
    socket.set_read_timeout(Some(WAIT / 4))?;
    let mut frame = [0; 128];
    for _ in 0..TRIES {
        socket.send(&question)?;
        let deadline = Instant::now() + WAIT;
        while Instant::now() < deadline {
            match socket.read(&mut frame) {
                Ok(length) => match claimant(&frame[..length], target) {
                    Some(other) if other != mac => return Ok(Some(other)),
                    _ => {}
                },
                Err(cause)
                    if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                Err(cause) => return Err(cause.into()),
            }
        }
    }
    Ok(None)
}

/// An Ethernet frame with an ARP request, as in RFC 826.
fn request(mac: Mac, sender: Ipv4Addr, target: Ipv4Addr) -> Vec<u8> {
    let header = [&[0xff; 6][..], &mac, &ARP.to_be_bytes()].concat();
    let ipv4_over_ethernet = [0, 1, 8, 0, 6, 4];
    [&header[..], &ipv4_over_ethernet, &[0, 1], &mac, &sender.octets(), &[0; 6], &target.octets()]
        .concat()
}

/// An Ethernet frame with a neighbor solicitation, as in RFC 4861.
fn solicitation(mac: Mac, sender: Ipv6Addr, target: Ipv6Addr) -> Vec<u8> {
    let mut group = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0).octets();
    group[13..].copy_from_slice(&target.octets()[13..]);
    let mut message = [&[SOLICITATION, 0, 0, 0, 0, 0, 0, 0][..], &target.octets()].concat();
    if !sender.is_unspecified() {
        message.extend([1, 1].iter().chain(&mac));
    }
    let (length, addresses) = (message.len() as u8, [sender.octets(), group].concat());
    let summed = [&addresses[..], &[0, length, 0, ICMPV6], &message].concat();
    let sum: u32 = summed.chunks(2).map(|it| u32::from(u16::from_be_bytes([it[0], it[1]]))).sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    message[2..4].copy_from_slice(&(!((folded + (folded >> 16)) as u16)).to_be_bytes());
    let header = [&[0x33, 0x33][..], &group[12..], &mac, &IPV6.to_be_bytes()].concat();
    [&header[..], &[0x60, 0, 0, 0, 0, length, ICMPV6, 255], &addresses, &message].concat()
}

/// Returns the sender of a frame that claims `target`.
fn claimant(frame: &[u8], target: IpAddr) -> Option<Mac> {
    let claims = match target {
        IpAddr::V4(target) => frame.get(28..32)? == target.octets(),
        IpAddr::V6(target) => {
            (*frame.get(20)?, *frame.get(54)?) == (ICMPV6, ADVERTISEMENT)
                && frame.get(62..78)? == target.octets()
        }
    };
    if claims { frame.get(6..12)?.try_into().ok() } else { None }
}
