//! What each kernel computes, on the host. A test holds this to the CUDA sources, bit for bit.
//!
//! The stand-in driver compiles this file and `table.rs` too, so they use nothing else of the crate.

use super::table::{Damage, Kernel};

/// Device memory that the host can reach.
pub trait HostMemory {
    /// Copies out the bytes at `address`.
    fn read(&mut self, address: u64, bytes: &mut [u8]);
    /// Overwrites the bytes at `address`.
    fn write(&mut self, address: u64, bytes: &[u8]);
}

/// Runs a kernel. Each argument fills the low bytes of its word.
pub fn run_on_host(kernel: Kernel, arguments: &[u64], memory: &mut dyn HostMemory) {
    let host = &mut Host(memory);
    match (kernel, arguments) {
        (Kernel::FillBytes, &[count, bytes, value]) => {
            host.0.write(bytes, &vec![value as u8; count as usize])
        }
        (Kernel::CheckBytes, &[count, bytes, value, damage]) => {
            host.check(bytes, &vec![value as u8; count as usize], 1, damage);
        }
        (Kernel::FillPattern, &[count, words, seed]) => host.0.write(words, &pattern(count, seed)),
        (Kernel::CheckPattern, &[count, words, seed, damage]) => {
            host.check(words, &pattern(count, seed), 8, damage)
        }
        (Kernel::Spin, &[_, _]) => {}
        (Kernel::Matmul, &[count, out, a, b, columns, depth, a_row, a_depth, b_depth, b_column]) => {
            let a = host.floats(a, count / columns * depth);
            let b = host.floats(b, depth * columns);
            let sums = (0..count).map(|i| {
                let (row, column) = (i / columns * a_row, i % columns * b_column);
                let product = |k| a[(row + k * a_depth) as usize] * b[(column + k * b_depth) as usize];
                (0..depth).fold(0.0, |sum, k| sum + product(k))
            });
            host.store(out, sums);
        }
        (Kernel::AddBias, &[count, values, bias, columns]) => {
            let (old, bias) = (host.floats(values, count), host.floats(bias, columns));
            host.store(values, old.iter().zip(bias.iter().cycle()).map(|(value, bias)| value + bias));
        }
        (Kernel::ReluGate, &[count, values, gate]) => {
            let pairs = host.floats(values, count).into_iter().zip(host.floats(gate, count));
            host.store(values, pairs.map(|(value, gate)| if gate <= 0.0 { 0.0 } else { value }));
        }
        (Kernel::ColumnSums, &[count, sums, values, rows]) => {
            let values = host.floats(values, rows * count);
            let column_sum = |i| (0..rows).fold(0.0, |sum, row| sum + values[(row * count + i) as usize]);
            host.store(sums, (0..count).map(column_sum));
        }
        (Kernel::SquaredError, &[count, shares, gradient, predicted, wanted]) => {
            let pairs = host.floats(predicted, count).into_iter().zip(host.floats(wanted, count));
            let errors: Vec<f32> = pairs.map(|(predicted, wanted)| predicted - wanted).collect();
            host.store(shares, errors.iter().map(|error| error * error / count as f32));
            host.store(gradient, errors.iter().map(|error| 2.0 * error / count as f32));
        }
        (Kernel::Adam, &[count, weights, gradient, mean, variance, rate, beta1, beta2]) => {
            let [rate, beta1, beta2] = [rate, beta1, beta2].map(|bits| f32::from_bits(bits as u32));
            let [mut w, g, mut m, mut v] =
                [weights, gradient, mean, variance].map(|at| host.floats(at, count));
            for i in 0..count as usize {
                m[i] = beta1 * m[i] + (1.0 - beta1) * g[i];
                v[i] = beta2 * v[i] + (1.0 - beta2) * g[i] * g[i];
                w[i] -= rate * m[i] / (v[i].sqrt() + 1e-8);
            }
            for (address, values) in [(weights, w), (mean, m), (variance, v)] {
                host.store(address, values.into_iter());
            }
        }
        _ => panic!("{} takes {} arguments, not {}", kernel.name(), kernel.arity(), arguments.len()),
    }
}

fn pattern(words: u64, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; 8 * words as usize];
    for (index, word) in bytes.as_chunks_mut().0.iter_mut().enumerate() {
        *word = (seed << 40).wrapping_add(index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes();
    }
    bytes
}

struct Host<'a>(&'a mut dyn HostMemory);

impl Host<'_> {
    fn bytes(&mut self, address: u64, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        self.0.read(address, &mut bytes);
        bytes
    }

    fn floats(&mut self, address: u64, count: u64) -> Vec<f32> {
        floats_from_bytes(&self.bytes(address, 4 * count as usize))
    }

    fn store(&mut self, address: u64, values: impl Iterator<Item = f32>) {
        self.0.write(address, values.map(f32::to_le_bytes).collect::<Vec<_>>().as_flattened());
    }

    fn check(&mut self, address: u64, expected: &[u8], element_bytes: usize, damage_address: u64) {
        let found = self.bytes(address, expected.len());
        if found == expected {
            return;
        }
        let mut record = [0; Damage::BYTES];
        self.0.read(damage_address, &mut record);
        let mut damage = Damage::from_bytes(record);
        let pairs = found.chunks(element_bytes).rev().zip(expected.chunks(element_bytes).rev());
        for (distance, _) in (1..).zip(pairs).filter(|(_, (found, expected))| found != expected) {
            damage.elements += 1;
            damage.distance_from_end = damage.distance_from_end.max(distance);
        }
        self.0.write(
            damage_address,
            [damage.elements, damage.distance_from_end].map(u64::to_le_bytes).as_flattened(),
        );
    }
}

/// Reads device bytes as floats.
pub fn floats_from_bytes(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&float| f32::from_le_bytes(float)).collect()
}
