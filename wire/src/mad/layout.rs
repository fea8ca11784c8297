//! Structures whose fields sit at fixed bit positions, as the specification's tables give them.

use crate::{Gid, Psn, Qpn};

/// Where a field is. Bit 0 is the most significant bit of its byte.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) byte: usize,
    pub(super) bit: usize,
    pub(super) width: usize,
}

impl Place {
    /// How many bytes the field touches, and how many bits of the last one follow it.
    fn extent(self) -> (usize, usize) {
        let len = (self.bit + self.width).div_ceil(8);
        (len, 8 * len - self.bit - self.width)
    }

    fn mask(self) -> u64 {
        u64::MAX >> (64 - self.width)
    }

    fn get(self, bytes: &[u8]) -> u64 {
        let (len, shift) = self.extent();
        let word = bytes[self.byte..][..len].iter().fold(0, |word, &b| word << 8 | u64::from(b));
        word >> shift & self.mask()
    }

    /// The field's bits must be zero so far.
    fn put(self, bytes: &mut [u8], value: u64) {
        let (len, shift) = self.extent();
        let word = ((value & self.mask()) << shift).to_be_bytes();
        for (byte, new) in bytes[self.byte..][..len].iter_mut().zip(&word[8 - len..]) {
            *byte |= new;
        }
    }
}

pub(super) trait Field {
    fn read(bytes: &[u8], place: Place) -> Self;
    fn write(&self, bytes: &mut [u8], place: Place);
}

macro_rules! numbers {
    ($($type:ty: $from:expr, $into:expr;)*) => {$(
        impl Field for $type {
            fn read(bytes: &[u8], place: Place) -> Self {
                $from(place.get(bytes))
            }

            fn write(&self, bytes: &mut [u8], place: Place) {
                place.put(bytes, $into(*self));
            }
        }
    )*};
}

numbers! {
    bool: |raw| raw != 0, u64::from;
    u8: |raw| raw as u8, u64::from;
    u16: |raw| raw as u16, u64::from;
    u32: |raw| raw as u32, u64::from;
    u64: u64::from, u64::from;
    Qpn: |raw| Qpn::new(raw as u32), |qpn: Qpn| qpn.get().into();
    Psn: |raw| Psn::new(raw as u32), |psn: Psn| psn.get().into();
}

impl<const N: usize> Field for [u8; N] {
    fn read(bytes: &[u8], place: Place) -> Self {
        debug_assert_eq!(place.width, 8 * N);
        std::array::from_fn(|index| bytes[place.byte + index])
    }

    fn write(&self, bytes: &mut [u8], place: Place) {
        bytes[place.byte..][..N].copy_from_slice(self);
    }
}

impl Field for Gid {
    fn read(bytes: &[u8], place: Place) -> Self {
        Self(Field::read(bytes, place))
    }

    fn write(&self, bytes: &mut [u8], place: Place) {
        self.0.write(bytes, place);
    }
}

/// Defines structures of `[len]` bytes, with each field at `(byte, bit, width in bits)`.
/// Bits that no field covers are ignored when read, and written as zero.
macro_rules! layout {
    ($(
        $(#[$meta:meta])*
        $vis:vis $name:ident[$len:expr] {
            $($(#[$doc:meta])* $field:ident: $type:ty = ($byte:expr, $bit:expr, $width:expr),)*
        }
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        $vis struct $name {
            $($(#[$doc])* $vis $field: $type,)*
        }

        const _: () = {
            use $crate::mad::layout::{Field, Place};

            $(assert!($byte + usize::div_ceil($bit + $width, 8) - 1 < $len);)*

            impl $name {
                /// Reads the fields from their places on the wire.
                $vis fn from_bytes(bytes: &[u8; $len]) -> Self {
                    Self {
                        $($field: Field::read(bytes, Place { byte: $byte, bit: $bit, width: $width }),)*
                    }
                }

                /// The bytes on the wire. A value too wide for its field loses its high bits.
                $vis fn to_bytes(&self) -> [u8; $len] {
                    let mut bytes = [0; $len];
                    $(self.$field.write(&mut bytes, Place { byte: $byte, bit: $bit, width: $width });)*
                    bytes
                }
            }

            impl Default for $name {
                fn default() -> Self {
                    Self::from_bytes(&[0; $len])
                }
            }
        };
    )*};
}
pub(super) use layout;
