//! A Burn program that knows nothing of cudapool. It leaves one tensor alive, for a leak report to show who served it.

use burn_cuda::{Cuda, CudaDevice};
use burn_tensor::backend::Backend;
use burn_tensor::{Tensor, TensorData};

const WIDTH: usize = 1000;

fn main() {
    let device = CudaDevice::default();
    for rows in [10, 4000, 300, 9000] {
        let values: Vec<f32> = (0..rows * WIDTH).map(|index| (index % 977) as f32).collect();
        let input = Tensor::<Cuda, 2>::from_data(TensorData::new(values.clone(), [rows, WIDTH]), &device);
        // Kernels are compiled and launched, but on the stand-in they compute nothing.
        let output = (input.clone() + input.clone()).exp();
        assert_eq!(output.into_data().num_elements(), values.len());
        assert!(input.into_data().to_vec::<f32>().unwrap() == values);
        <Cuda>::memory_cleanup(&device);
    }
    std::mem::forget(Tensor::<Cuda, 1>::from_floats([1.0], &device));
    <Cuda>::sync(&device).unwrap();
}
