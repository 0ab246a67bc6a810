//! A small Llama of candle's own, with zero weights. The programs know nothing of cudapool.
//!
//! `generate`, and `serve THREADS AT_ONCE`, which has that many threads (0 for one with each request) and so many requests at once.

use std::sync::{Barrier, mpsc};
use std::thread;

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Cache, Config, Llama};

const REQUESTS: usize = 16;

/// `StandinCounters` of `standin.h`.
#[repr(C)]
struct Counters {
    held_bytes: u64,
    peak_held_bytes: u64,
    memory_calls: u64,
    host_waits: u64,
    stream_waits: u64,
    nanos_inside: u64,
    violations: u64,
}

unsafe extern "C" {
    safe fn standin_counters() -> Counters;
}

struct Model {
    llama: Llama,
    config: Config,
    device: Device,
}

fn main() -> Result<()> {
    let device = Device::new_cuda(0)?;
    let config = Config {
        hidden_size: 2048,
        intermediate_size: 8192,
        num_hidden_layers: 2,
        num_key_value_heads: 8,
        ..Config::config_7b_v2(false)
    };
    let llama = Llama::load(VarBuilder::zeros(DType::BF16, &device), &config)?;
    device.synchronize()?;
    let model = Model { llama, config, device };
    let numbers: Vec<usize> = std::env::args().skip(2).map(|word| word.parse().expect("a number")).collect();
    match numbers[..] {
        [threads, at_once] => serve(&model, threads, at_once),
        _ => cold_and_warm(|| (0..3).try_for_each(|index| model.generate(index, 24, &Barrier::new(1)))),
    }
}

/// Does the work twice, and prints what the driver saw the second time.
fn cold_and_warm(mut work: impl FnMut() -> Result<()>) -> Result<()> {
    work()?;
    let before = standin_counters();
    work()?;
    let after = standin_counters();
    println!("peak_held_mib {}", after.peak_held_bytes >> 20);
    println!("warm_memory_calls {}", after.memory_calls - before.memory_calls);
    println!("warm_host_waits {}", after.host_waits - before.host_waits);
    println!("stream_waits {}\nviolations {}", after.stream_waits, after.violations);
    Ok(())
}

impl Model {
    /// A prompt, and then a token at a time. Requests that share `in_step` take each step together.
    fn generate(&self, request: usize, tokens: usize, in_step: &Barrier) -> Result<()> {
        let prompt = 200 + request * 7919 % 1800;
        let mut cache = Cache::new(true, DType::BF16, &self.config, &self.device)?;
        let steps = [(0, prompt)].into_iter().chain((prompt..prompt + tokens).map(|position| (position, 1)));
        for (position, length) in steps {
            let input = Tensor::from_vec(vec![1u32; length], (1, length), &self.device)?;
            // As for sampling, the logits come to the host.
            self.llama.forward(&input, position, &mut cache)?.squeeze(0)?.to_vec1::<f32>()?;
            in_step.wait();
        }
        Ok(())
    }
}

fn serve(model: &Model, threads: usize, at_once: usize) -> Result<()> {
    let (in_step, (answer, answers)) = (Barrier::new(at_once), mpsc::channel());
    let respond = |request| answer.send(model.generate(request, 1, &in_step)).unwrap();
    thread::scope(|scope| {
        let start_worker = |_| {
            let (ask, asked) = mpsc::channel();
            scope.spawn(move || asked.iter().for_each(respond));
            ask
        };
        let workers: Vec<_> = (0..threads).map(start_worker).collect();
        cold_and_warm(|| {
            (0..REQUESTS).step_by(at_once).try_for_each(|first| {
                for request in first..first + at_once {
                    match workers.get(request % threads.max(1)) {
                        Some(worker) => worker.send(request).unwrap(),
                        None => drop(scope.spawn(move || respond(request))),
                    }
                }
                answers.iter().take(at_once).collect()
            })
        })
    })
}
