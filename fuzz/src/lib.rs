//! What the fuzz targets do with an input. Each panics if softrnic breaks a promise.
//!
//! They are plain functions, so that `cargo test` also runs them: on random inputs, and on the
//! past findings in `findings/TARGET/`.

mod formats;
mod intruder;
mod manager;
mod responder;

pub use formats::{iwarp, mad, roce, settings};
pub use manager::manager;
pub use responder::responder;
pub use softrnic_netdev::system::fuzz_same_host as same_host;

#[cfg(test)]
mod tests {
    use std::path::Path;

    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    fn exercise(name: &str, target: fn(&[u8])) {
        let findings = Path::new(env!("CARGO_MANIFEST_DIR")).join("findings").join(name);
        for file in findings.read_dir().into_iter().flatten() {
            let path = file.unwrap().path();
            println!("{}", path.display());
            target(&std::fs::read(path).unwrap());
        }
        for seed in 0..100 {
            println!("seed {seed}");
            let mut random = StdRng::seed_from_u64(seed);
            // Small numbers choose valid cases more often.
            let mask = [0xff, 0x0f, 0x83][seed as usize % 3];
            let input = (0..random.random_range(0..600)).map(|_| random.random::<u8>() & mask);
            target(&input.collect::<Vec<_>>());
        }
    }

    macro_rules! targets {
        ($($name:ident),*) => {$(
            #[test]
            fn $name() {
                exercise(stringify!($name), super::$name);
            }
        )*};
    }

    targets!(iwarp, mad, manager, responder, roce, same_host, settings);
}
