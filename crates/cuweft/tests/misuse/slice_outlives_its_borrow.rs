use cuweft::{Result, View};

fn first(view: &View<u8>) -> Result<u8> {
    let borrow = view.borrow_host()?;
    let bytes: &[u8] = &borrow;
    drop(borrow);
    Ok(bytes[0])
}

fn main() {}
