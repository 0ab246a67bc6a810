//! The unchanged program with the interposer linked in, where cudarc loads the driver at run time and passes it by.

mod unchanged;

cudapool::interpose!();

fn main() -> Result<(), cudarc::driver::DriverError> {
    unchanged::main()
}
