fn main() {
    // Once it is loaded, a search for the driver by this name finds it.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1");
}
