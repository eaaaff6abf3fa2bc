//! Opens a port.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
};

use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;

/// `[::]` takes IPv4 too, whatever the system's default, and on a system with no IPv6 takes only that.
pub fn listen(mut address: SocketAddr, backlog: i32) -> io::Result<TcpListener> {
    let is_any = address.ip() == Ipv6Addr::UNSPECIFIED;
    let socket = match Socket::new(Domain::for_address(address), Type::STREAM, None) {
        Ok(socket) if is_any => socket.set_only_v6(false).map(|()| socket),
        Err(_) if is_any => {
            address.set_ip(Ipv4Addr::UNSPECIFIED.into());
            Socket::new(Domain::IPV4, Type::STREAM, None)
        }
        opened => opened,
    }?;
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(backlog)?;
    TcpListener::from_std(socket.into())
}

#[cfg(test)]
#[tokio::test]
async fn the_unspecified_ipv6_address_takes_ipv4_too() {
    let listener = listen((Ipv6Addr::UNSPECIFIED, 0).into(), 1).unwrap();
    tokio::net::TcpStream::connect((Ipv4Addr::LOCALHOST, listener.local_addr().unwrap().port()))
        .await
        .unwrap();
}
