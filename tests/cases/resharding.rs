//! Which layout `reshard` and `import` give each tensor.

use std::fs;
use std::path::Path;

use shardkeep::{Flat, Layout, Mesh, Region, State};
use shardkeep_tests::process::{finish, mpirun};
use shardkeep_tests::{assert_says, contents, numbered, on_ranks, scratch};

use crate::{CLI, shardkeep};

/// Saves `old`, from a 2 × 2 mesh.
fn save_model(folder: &Path) {
    let mesh = Mesh::new([("dp", 2), ("tp", 2)]);
    on_ranks(4, |comm| {
        let layouts = [
            ("both", Layout::on(&mesh).split("dp", 0).split("tp", 1)),
            ("qkv", Layout::on(&mesh).split_sections("tp", 0, [8, 2, 2])),
            ("norm", Layout::on(&mesh)),
            ("columns", Layout::boxes([Region::new([0, comm.rank()], [12, 1])])),
        ];
        let buffers = layouts.each_ref().map(|(_, layout)| numbered(layout, &[12, 4], comm.rank()));
        let mut state = State::new();
        for ((name, layout), buffer) in layouts.iter().zip(&buffers) {
            state.tensor(*name, buffer, [12, 4], layout);
        }
        state.flat("flat", &[1u8; 3], &Flat::new(&mesh, "dp").tensor("a", [5])).tensor(
            "scale",
            &[2f32],
            [],
            Layout::whole(),
        );
        shardkeep::save(comm, &state, folder.join("old"))
    });
}

/// Reshards `old`, and returns each tensor's new layout.
fn layouts_after(folder: &Path, layout: &str) -> Vec<String> {
    shardkeep(folder, &format!("reshard old new --overwrite {layout}")).expect(0);
    shardkeep(folder, "diff old new").expect(0);
    let about = shardkeep(folder, "inspect new --json").expect(0).json();
    about["tensors"]
        .as_array()
        .unwrap()
        .iter()
        .map(|tensor| tensor["layout"].as_str().unwrap().to_owned())
        .collect()
}

#[test]
fn tensors_without_a_rule_keep_their_kind_of_split() {
    let folder = scratch();
    save_model(folder.path());
    let flat = "dp splits a flat buffer of 6, from 0";
    assert_eq!(
        layouts_after(folder.path(), "--world-size 3"),
        [
            "dp splits dim 0",
            "dp splits dim 0 in sections [8, 2, 2]",
            "replicated",
            "dp splits dim 1",
            flat,
            "replicated"
        ]
    );
    assert_eq!(
        layouts_after(folder.path(), "--mesh new=2,tp=3"),
        [
            "tp splits dim 1",
            "tp splits dim 0 in sections [8, 2, 2]",
            "replicated",
            "new splits dim 1",
            "replicated",
            "replicated"
        ]
    );
}

#[test]
fn the_first_matching_rule_wins_and_scalars_ignore_it() {
    let folder = scratch();
    save_model(folder.path());
    let rules = r#"
        rule = [
            { match = "q?v", split = { tp = 0, dp = 1 }, sections = [6, 6] },
            { match = "flat.*", only = { dp = 2 } },
            { match = "norm" },
            { match = "*", split = { tp = 1 } },
            { match = "both", split = { dp = 0 } },
        ]"#;
    fs::write(folder.path().join("rules.toml"), rules).unwrap();
    let qkv = "tp splits dim 0 in sections [6, 6], dp splits dim 1";
    assert_eq!(
        layouts_after(folder.path(), "--mesh dp=3,tp=2 --rules rules.toml"),
        ["tp splits dim 1", qkv, "replicated", "tp splits dim 1", "only on dp 2", "replicated"]
    );
    let finished =
        shardkeep(folder.path(), "reshard old other --mesh dp=3,tp=2 --rules rules.toml").expect(0);
    assert_says(finished.stderr, &["rule 5 of rules.toml (\"both\") applies to no tensor"]);
}

#[test]
fn a_bad_rules_file_is_explained_and_changes_nothing() {
    let folder = scratch();
    save_model(folder.path());
    let before = contents(&folder.path().join("old"));
    let cases = [
        ("[[rule]\n", "line 1"),
        ("[[rule]]\nmatch = '*'\nsplitt = { dp = 0 }", "unknown field `splitt`"),
        ("[[rule]]\nsplit = { dp = 0 }", "missing field `match`"),
        ("[[rule]]\nmatch = '[a'", "rule 1"),
        ("[[rule]]\nmatch = 'none'\nsplit = { pp = 0 }", "no axis \"pp\""),
        ("[[rule]]\nmatch = '*'\nsplit = { dp = -1 }", "dp = -1"),
        ("[[rule]]\nmatch = 'qkv'\nsplit = { dp = 2 }", "qkv: rule 1"),
        ("[[rule]]\nmatch = 'qkv'\nsplit = { dp = 0 }\nsections = [8, 2]", "add up to 10"),
    ];
    for (rules, words) in cases {
        fs::write(folder.path().join("rules.toml"), rules).unwrap();
        let finished =
            shardkeep(folder.path(), "reshard old old --overwrite --mesh dp=3 --rules rules.toml")
                .expect(2);
        assert_says(finished.stderr, &["rules.toml", words]);
    }
    assert_eq!(contents(&folder.path().join("old")), before);
}

#[test]
fn a_checkpoint_can_be_resharded_in_place() {
    let folder = scratch();
    save_model(folder.path());
    shardkeep(folder.path(), "reshard old copy --world-size 4").expect(0);
    assert_says(
        shardkeep(folder.path(), "reshard old old --world-size 2").expect(2).stderr,
        &["--overwrite"],
    );
    shardkeep(folder.path(), "reshard old old --world-size 2 --overwrite").expect(0);
    shardkeep(folder.path(), "diff old copy").expect(0);
    assert_eq!(contents(&folder.path().join("old")).len(), 3);
}

#[test]
fn mpi_ranks_share_the_work_and_print_once() {
    let folder = scratch();
    crate::save_numbered(&shardkeep::Options::new(), 2, &[3000, 1000], &folder.path().join("old"));
    let together =
        |line: &str| finish(mpirun(3, CLI).current_dir(folder.path()).args(line.split(' ')));
    assert_eq!(together("reshard old one --world-size 1").expect(0).stdout.lines().count(), 1);
    assert_eq!(contents(&folder.path().join("one")).len(), 1 + 3, "each process writes a file");
    together("reshard one five --world-size 5").expect(0);
    together("export five out.safetensors").expect(0);
    together("verify five").expect(0);
    together("diff old out.safetensors").expect(0);
    assert_eq!(
        together("export five out.safetensors").expect(2).stderr.matches("already exists").count(),
        1
    );
    shardkeep_tests::edit(&shardkeep_tests::data_file(&folder.path().join("five"), 4), |bytes| {
        bytes[9] ^= 1
    });
    assert_says(together("verify five").expect(1).stdout, &["rank-00004"]);
}
