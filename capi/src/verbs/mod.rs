//! libibverbs.

mod address;
mod builder;
pub(crate) mod context;
pub(crate) mod cq;
mod cq_ex;
mod device_memory;
pub(crate) mod domain;
pub(crate) mod events;
mod memory;
pub(crate) mod names;
mod post;
pub(crate) mod qp;
mod query;
pub(crate) mod srq;
mod unsupported;

use std::ops::Deref;

use context::Context;
use softrnic_verbs::abi::ibv_context;

use crate::boundary::{Backed, Failure, Object, Outcome, Ptr, Result, guard};

/// The private part of an object that belongs to a context.
pub(crate) struct Member<S> {
    context: Ptr<ibv_context>,
    state: S,
}

impl<S> Deref for Member<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.state
    }
}

/// A C type whose objects belong to a context, or are one.
pub(crate) trait InContext: Backed + Sized {
    fn context(pointer: Ptr<Self>) -> Result<Ptr<ibv_context>>;
}

/// Declares C types whose objects have the visible part `$visible` and the private `$state`.
macro_rules! members {
    ($($c:ident as $name:literal: $visible:ident + $state:ty;)*) => {$(
        impl $crate::boundary::Backed for $c {
            type Visible = $visible;
            type State = $crate::verbs::Member<$state>;
            const NAME: &str = $name;
        }

        impl $crate::verbs::InContext for $c {
            fn context(pointer: Ptr<Self>) -> $crate::boundary::Result<Ptr<ibv_context>> {
                Ok(pointer.object()?.context)
            }
        }
    )*};
}
use members;

type ObjectOf<T> = Object<<T as Backed>::Visible, <T as Backed>::State>;

/// Runs the body of a verb on its first argument, and tells the checker of this library's refusals.
#[inline]
fn call<T: InContext, R>(
    verb: &'static str,
    subject: Ptr<T>,
    body: impl FnOnce(&Context, &ObjectOf<T>) -> Result<R>,
) -> Outcome<R> {
    guard(|| {
        let context = T::context(subject)?.object()?;
        body(context, subject.object()?).map_err(|failure| context.report(verb, failure))
    })
}

/// Like [`call`], and frees the subject if the body succeeds.
fn destroy<T: InContext>(
    verb: &'static str,
    subject: Ptr<T>,
    body: impl FnOnce(&Context, &ObjectOf<T>) -> Result<()>,
) -> Outcome<()> {
    let outcome = call(verb, subject, body);
    if outcome.0.is_err() {
        return outcome;
    }
    guard(|| {
        // SAFETY: the call found the object, and the program has asked for its end.
        unsafe { subject.free() };
        Ok(())
    })
}

impl Context {
    /// Makes an object of this context.
    fn adopt<T, S>(&self, visible: T::Visible, state: S) -> Ptr<T>
    where
        T: Backed<State = Member<S>>,
    {
        Object::publish(visible, Member { context: self.pointer(), state })
    }

    /// The object behind a further argument, which must be of this context.
    #[inline]
    fn member<'call, T: InContext>(&self, raw: *mut T) -> Result<&'call ObjectOf<T>> {
        let pointer = Ptr::new(raw);
        if T::context(pointer)? != self.pointer() {
            return Err(Failure::invalid(format!("{} belongs to another ibv_context", T::NAME)));
        }
        pointer.object()
    }

    /// Like [`Self::member`], for an argument that may be null.
    fn optional<'call, T: InContext>(&self, raw: *mut T) -> Result<Option<&'call ObjectOf<T>>> {
        (!raw.is_null()).then(|| self.member(raw)).transpose()
    }
}
