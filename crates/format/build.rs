//! Compiles the schema, without `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto/shardkeep.proto");
    let schema = protox::compile(["shardkeep.proto"], ["proto"])?;
    // The schema's comments hold indented text, which rustdoc would run as tests.
    prost_build::Config::new().disable_comments(["."]).btree_map(["."]).compile_fds(schema)?;
    Ok(())
}
