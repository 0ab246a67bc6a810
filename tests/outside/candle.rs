//! An ordinary candle program, which knows nothing of cudapool. It trains for ever, or with the argument `forget`
//! for a few steps, of which it keeps each loss without `detach`.

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap, linear_no_bias};

const WIDTH: usize = 8192;

fn main() -> Result<()> {
    let (device, variables) = (Device::new_cuda(0)?, VarMap::new());
    let builder = VarBuilder::from_varmap(&variables, DType::F32, &device);
    let layers: Vec<_> =
        (0..8).map(|index| linear_no_bias(WIDTH, WIDTH, builder.pp(index))).collect::<Result<_>>()?;
    let mut optimizer = AdamW::new_lr(variables.all_vars(), 1e-4)?;
    let (forgets_detach, mut losses) = (std::env::args().any(|word| word == "forget"), Vec::new());
    while !forgets_detach || losses.len() < 16 {
        let mut hidden = Tensor::randn(0f32, 1., (1024, WIDTH), &device)?;
        for layer in &layers {
            hidden = layer.forward(&hidden)?.relu()?; // kept
        }
        let loss = hidden.mean_all()?;
        optimizer.backward_step(&loss)?;
        loss.to_scalar::<f32>()?;
        losses.extend(forgets_detach.then_some(loss));
    }
    // As the state of a program that is stopped would, they outlive `main`.
    losses.leak();
    Ok(())
}
