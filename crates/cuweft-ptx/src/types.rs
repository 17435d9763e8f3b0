//! The keywords that declarations and instructions share.

/// Declares an enum of PTX keywords with its spelling in both directions.
macro_rules! keywords {
    ($(#[$meta:meta])* $name:ident { $($variant:ident = $text:literal),* $(,)? }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum $name {
            $(#[doc = concat!("`.", $text, "`")] $variant),*
        }

        impl $name {
            /// The keyword spelled `text`, without its leading dot.
            pub fn from_keyword(text: &str) -> Option<Self> {
                match text {
                    $($text => Some(Self::$variant),)*
                    _ => None,
                }
            }

            /// The spelling, without its leading dot.
            pub fn keyword(self) -> &'static str {
                match self {
                    $(Self::$variant => $text),*
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(self.keyword())
            }
        }
    };
}
pub(crate) use keywords;

keywords! {
    /// A state space.
    Space {
        Reg = "reg", Global = "global", Const = "const", Shared = "shared", Local = "local",
        Param = "param", Tex = "tex",
    }
}

keywords! {
    /// The type of a variable or an instruction.
    Type {
        Pred = "pred",
        B8 = "b8", B16 = "b16", B32 = "b32", B64 = "b64", B128 = "b128",
        U8 = "u8", U16 = "u16", U32 = "u32", U64 = "u64",
        S8 = "s8", S16 = "s16", S32 = "s32", S64 = "s64",
        U16x2 = "u16x2", S16x2 = "s16x2",
        F16 = "f16", F16x2 = "f16x2", BF16 = "bf16", BF16x2 = "bf16x2",
        TF32 = "tf32", F32 = "f32", F64 = "f64",
        E4m3 = "e4m3", E5m2 = "e5m2", E4m3x2 = "e4m3x2", E5m2x2 = "e5m2x2",
        TexRef = "texref", SamplerRef = "samplerref", SurfRef = "surfref",
    }
}

impl Type {
    /// The size of one value. A predicate counts as one byte.
    #[inline]
    pub fn bytes(self) -> u32 {
        use Type::*;
        match self {
            Pred | B8 | U8 | S8 | E4m3 | E5m2 => 1,
            B16 | U16 | S16 | F16 | BF16 | E4m3x2 | E5m2x2 => 2,
            B32 | U32 | S32 | U16x2 | S16x2 | F16x2 | BF16x2 | TF32 | F32 => 4,
            B64 | U64 | S64 | F64 | TexRef | SamplerRef | SurfRef => 8,
            B128 => 16,
        }
    }

    /// The width of one value.
    #[inline]
    pub fn bits(self) -> u32 {
        self.bytes() * 8
    }

    /// Whether this is a signed integer.
    #[inline]
    pub fn is_signed(self) -> bool {
        matches!(self, Self::S8 | Self::S16 | Self::S32 | Self::S64)
    }

    /// Whether this is a scalar integer, signed, unsigned or untyped, of at most 64 bits.
    pub fn is_integer(self) -> bool {
        use Type::*;
        self.is_signed() || matches!(self, B8 | B16 | B32 | B64 | U8 | U16 | U32 | U64)
    }

    /// Whether this is a floating-point number or a pair of them.
    pub fn is_float(self) -> bool {
        use Type::*;
        let scalar = self.half().unwrap_or(self);
        matches!(scalar, E4m3 | E5m2 | F16 | BF16 | TF32 | F32 | F64)
    }

    /// The type of each half of a packed pair.
    pub fn half(self) -> Option<Self> {
        use Type::*;
        match self {
            U16x2 => Some(U16),
            S16x2 => Some(S16),
            F16x2 => Some(F16),
            BF16x2 => Some(BF16),
            E4m3x2 => Some(E4m3),
            E5m2x2 => Some(E5m2),
            _ => None,
        }
    }

    /// The integer of twice the width, for the 16-bit and 32-bit integers.
    pub fn doubled(self) -> Option<Self> {
        match self {
            Self::U16 => Some(Self::U32),
            Self::S16 => Some(Self::S32),
            Self::U32 => Some(Self::U64),
            Self::S32 => Some(Self::S64),
            _ => None,
        }
    }

    /// The value in the low bits of `bits`, sign-extended if the type is signed and otherwise
    /// zero-extended.
    #[inline]
    pub fn extend(self, bits: u64) -> u64 {
        crate::semantics::Width::of(self).extend(bits)
    }
}
