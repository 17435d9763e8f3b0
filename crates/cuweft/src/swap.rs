//! Loops whose passes write one buffer from another, and then swap the two.

use std::panic::Location;

use bytemuck::Pod;

use crate::error::{Error, Result};
use crate::work::Site;
use crate::{Node, Ops, Path, Test, View};

impl Path {
    /// As [`while_nonzero`](Ops::while_nonzero) on a value in memory, with `current` and `next`
    /// trading contents after each pass. So the latest state is in `current` after any number of
    /// passes.
    ///
    /// `pass` gets the body, the view to read and the view to write, and must reach the two in no
    /// other way. It is called twice, since passes swap the views' roles. Contents move only once,
    /// through a temporary, and only after an odd number of passes. Profiles and
    /// [`max_passes`](crate::ExecOptions::max_passes) count two passes as one.
    ///
    /// ```
    /// # use cuweft::{Device, Graph, Ops};
    /// # let device = Device::best()?;
    /// // Each pass moves the queue up by one, until its head is zero.
    /// let (queue, spare) = (device.buffer_from(&[3u32, 2, 1, 0, 9])?, device.buffer(5)?);
    /// let head = device.buffer_from(&[3u32])?;
    /// let graph = Graph::new();
    /// graph.path(&device).while_swapping(&head, &queue, &spare, |body, current, next| {
    ///     body.copy(next, &current.slice(1..)?)?;
    ///     body.copy(&head, &next.slice(..1)?)
    /// })?;
    /// graph.instantiate(&device)?.launch(&device.stream()?)?;
    /// assert_eq!(queue.read()?[..2], [0, 9]);
    /// # Ok::<(), cuweft::Error>(())
    /// ```
    ///
    /// # Errors
    /// The two views differ in length, or `test` is a condition or lies in one of them.
    #[track_caller]
    pub fn while_swapping<T: Pod, R>(
        &self,
        test: impl Into<Test>,
        current: &View<T>,
        next: &View<T>,
        mut pass: impl FnMut(&Path, &View<T>, &View<T>) -> Result<R>,
    ) -> Result<Node> {
        let test = test.into();
        check(&test, current, next)?;
        // Closures lose the caller's line, which reports should give for the nodes added here.
        let site = Location::caller();
        let exchange = |body: &Path| {
            let aside = body.alloc::<T>(current.len())?.named("swapped contents");
            aside.node().added_at(site);
            for (to, from) in [(&*aside, current), (current, next), (next, &*aside)] {
                body.copy(to, from)?.added_at(site);
            }
            body.free(aside).map(|node| node.added_at(site))
        };
        self.while_nonzero(test.clone(), |body| {
            pass(body, current, next)?;
            let second = body.if_else(test, |body| pass(body, next, current), exchange)?;
            second.added_at(site);
            Ok(())
        })
    }
}

impl Node {
    fn added_at(&self, site: Site) {
        if let Ok((graph, id)) = self.locate() {
            graph.edit_contents(|contents| contents.node_mut(id).site = site);
        }
    }
}

fn check<T: Pod>(test: &Test, current: &View<T>, next: &View<T>) -> Result<()> {
    let is_in = |value: &View<u8>, side: &View<T>| value.any.ir.overlaps(&side.any.ir);
    let why = match test {
        Test::Condition(_) | Test::NewCondition => {
            "tests a value in memory, not a condition".into()
        }
        Test::Value(value) if is_in(value, current) || is_in(value, next) => {
            "cannot test a value within the views that it swaps".into()
        }
        Test::Value(_) if current.len() != next.len() => {
            let (current, next) = (current.len(), next.len());
            format!("needs views of one length, not of {current} and {next} elements")
        }
        Test::Value(_) => return Ok(()),
    };
    Err(Error::Argument(format!("a swapping loop {why}")))
}
