//! Copies each Rust example of the manual to `PAGE-N.rs`, and checks that the program includes it.

use std::path::Path;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=../../docs\ncargo::rerun-if-changed=src/main.rs");
    let (out, program) = (env::var("OUT_DIR").unwrap(), fs::read_to_string("src/main.rs").unwrap());
    for page in fs::read_dir("../../docs").unwrap().map(|entry| entry.unwrap().path()) {
        let (text, stem) = (fs::read_to_string(&page).unwrap(), page.file_stem().unwrap());
        for (number, rest) in text.split("```rust\n").enumerate().skip(1) {
            let (name, code) = (format!("{}-{number}", stem.display()), rest.split("```").next());
            assert!(program.contains(&format!("example!({name:?})")), "nothing runs {name}");
            fs::write(Path::new(&out).join(name + ".rs"), format!("{{\n{}}}", code.unwrap()))
                .unwrap();
        }
    }
}
