//! Prints a C file that compiles only if rdma-core's headers agree with softrnic's layouts.

fn main() {
    print!("{}", softrnic_verbs::abi::header_assertions());
}
