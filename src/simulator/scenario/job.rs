//! The allocations of a transformer, in the order in which an eager framework makes them.

use std::collections::HashMap;

use super::parameters::Parameters;
use crate::simulator::trace::{BufferId, ProgramBuilder, ReadErrorKind, StackId};

pub type Done<T = ()> = Result<T, ReadErrorKind>;

/// The size of a weight or an activation; statistics, moments and the loss take twice that.
pub const HALF_BYTES: u64 = 2;
const FLOAT_BYTES: u64 = 4;
const VOCABULARY: u64 = 32_000;

/// A program that is being written down.
pub struct Job {
    pub program: ProgramBuilder,
    pub parameters: Parameters,
    pub random: fastrand::Rng,
    /// The stream that allocations go to.
    pub stream: u64,
    labels: HashMap<&'static str, StackId>,
}

struct Weight {
    elements: u64,
    value: BufferId,
    gradient: Option<BufferId>,
    moments: Vec<BufferId>,
}

struct Layer {
    attention: Vec<Weight>,
    /// One in a dense model.
    experts: Vec<Vec<Weight>>,
}

pub struct Model {
    /// The layers below this one get no gradients, and keep no activations.
    pub first_trained_layer: usize,
    embedding: Vec<Weight>,
    layers: Vec<Layer>,
}

impl Model {
    fn weights(&mut self) -> impl Iterator<Item = &mut Weight> {
        let of_layers =
            self.layers.iter_mut().flat_map(|l| l.attention.iter_mut().chain(l.experts.iter_mut().flatten()));
        self.embedding.iter_mut().chain(of_layers)
    }
}

/// What one layer keeps for the backward pass.
struct Saved {
    attention: Vec<BufferId>,
    /// For each expert, its tokens and its activations.
    experts: Vec<(u64, Vec<BufferId>)>,
}

impl Job {
    pub fn new(parameters: Parameters) -> Self {
        let random = fastrand::Rng::with_seed(parameters.seed);
        Self { program: ProgramBuilder::default(), parameters, random, stream: 0, labels: HashMap::new() }
    }

    pub fn allocate(&mut self, label: &'static str, bytes: u64) -> Done<BufferId> {
        let label = *self.labels.entry(label).or_insert_with(|| self.program.label(label));
        self.program.allocate(bytes, self.stream, label)
    }

    pub fn free(&mut self, buffers: impl IntoIterator<Item = BufferId>) -> Done {
        buffers.into_iter().try_for_each(|buffer| self.program.free(buffer))
    }

    /// The size of `tokens` vectors of the model's width.
    pub fn row_bytes(&self, tokens: u64) -> u64 {
        tokens * self.parameters.width * HALF_BYTES
    }

    /// The length of the longest text in a batch: mostly about half of the limit, and now and then all of it.
    pub fn text_length(&mut self) -> u64 {
        let longest = self.parameters.length;
        (longest / 8 + self.random.u64(0..=longest / 2) + self.random.u64(0..=longest / 2)).clamp(1, longest)
    }

    pub fn load_model(&mut self) -> Done<Model> {
        let Parameters { width, layers, experts, .. } = self.parameters;
        let embedding = self.weights(&[VOCABULARY * width])?;
        let mut layer = || {
            let attention = self.weights(&[width, 3 * width * width, width * width, width])?;
            let experts =
                (0..experts).map(|_| self.weights(&[4 * width * width, 4 * width, 4 * width * width]));
            Ok(Layer { attention, experts: experts.collect::<Done<_>>()? })
        };
        Ok(Model {
            first_trained_layer: 0,
            embedding,
            layers: (0..layers).map(|_| layer()).collect::<Done<_>>()?,
        })
    }

    pub fn drop_model(&mut self, mut model: Model) -> Done {
        model.weights().try_for_each(|weight| self.free(weight.moments.drain(..).chain([weight.value])))
    }

    /// Forward, backward and one step of Adam.
    pub fn train(&mut self, model: &mut Model, tokens: u64) -> Done {
        let (output, mut saved) = self.forward(model, tokens, model.first_trained_layer)?;
        let logits = self.allocate("logits", tokens * VOCABULARY * HALF_BYTES)?;
        let probabilities = self.allocate("loss", tokens * VOCABULARY * FLOAT_BYTES)?;
        let loss = self.allocate("loss", FLOAT_BYTES)?;
        self.free([logits])?;
        let logits_gradient = self.allocate("loss", tokens * VOCABULARY * HALF_BYTES)?;
        self.free([probabilities])?;
        let mut gradient = self.allocate("backward", self.row_bytes(tokens))?;
        self.add_gradients(&mut model.embedding)?;
        self.free([logits_gradient, output])?;

        for (layer, saved) in model.layers.iter_mut().rev().zip(saved.drain(..).rev()) {
            for (weights, (routed, activations)) in layer.experts.iter_mut().zip(saved.experts).rev() {
                self.backward(weights, 4 * self.row_bytes(routed), activations)?;
            }
            self.backward(&mut layer.attention, 3 * self.row_bytes(tokens), saved.attention)?;
            let below = self.allocate("backward", self.row_bytes(tokens))?;
            self.free([std::mem::replace(&mut gradient, below)])?;
        }
        self.free([gradient, loss])?;
        self.step_optimizer(model)
    }

    /// A forward pass that keeps nothing.
    pub fn predict(&mut self, model: &Model, tokens: u64) -> Done {
        let (output, _) = self.forward(model, tokens, usize::MAX)?;
        self.free([output])
    }

    fn weights(&mut self, sizes: &[u64]) -> Done<Vec<Weight>> {
        let weight = |&elements: &u64| {
            let value = self.allocate("weights", elements * HALF_BYTES)?;
            Ok(Weight { elements, value, gradient: None, moments: Vec::new() })
        };
        sizes.iter().map(weight).collect()
    }

    fn forward(
        &mut self,
        model: &Model,
        tokens: u64,
        first_saved_layer: usize,
    ) -> Done<(BufferId, Vec<Saved>)> {
        let row_bytes = self.row_bytes(tokens);
        let mut input = self.allocate("activations", row_bytes)?;
        let mut all_saved = Vec::new();
        for index in 0..model.layers.len() {
            let mut attention = vec![input];
            for bytes in
                [tokens * FLOAT_BYTES, row_bytes, 3 * row_bytes, 16 * tokens * FLOAT_BYTES, row_bytes]
            {
                attention.push(self.allocate("activations", bytes)?);
            }
            let projected = self.allocate("activations", row_bytes)?;
            attention.push(self.allocate("activations", row_bytes)?);
            self.free([projected])?;

            let (mut experts, mut results) = (Vec::new(), Vec::new());
            for routed in self.route(tokens) {
                let sizes = [1, 4, 4].map(|times| times * self.row_bytes(routed));
                experts.push((
                    routed,
                    sizes.iter().map(|&bytes| self.allocate("activations", bytes)).collect::<Done<_>>()?,
                ));
                results.push(self.allocate("activations", sizes[0])?);
            }
            input = self.allocate("activations", row_bytes)?;
            self.free(results)?;
            let saved = Saved { attention, experts };
            if index >= first_saved_layer {
                all_saved.push(saved);
            } else {
                self.free(
                    saved.attention.into_iter().chain(saved.experts.into_iter().flat_map(|expert| expert.1)),
                )?;
            }
        }
        Ok((input, all_saved))
    }

    /// How many tokens each expert gets. With several, every token goes to two.
    fn route(&mut self, tokens: u64) -> Vec<u64> {
        let total = tokens * self.parameters.experts.min(2);
        let mut cuts: Vec<u64> = (1..self.parameters.experts).map(|_| self.random.u64(0..=total)).collect();
        cuts.extend([0, total]);
        cuts.sort_unstable();
        cuts.windows(2).map(|pair| (pair[1] - pair[0]).max(1)).collect()
    }

    fn backward(&mut self, weights: &mut [Weight], hidden_bytes: u64, activations: Vec<BufferId>) -> Done {
        let hidden = [self.allocate("backward", hidden_bytes)?, self.allocate("backward", hidden_bytes)?];
        self.add_gradients(weights)?;
        self.free(hidden.into_iter().chain(activations.into_iter().rev()))
    }

    fn add_gradients(&mut self, weights: &mut [Weight]) -> Done {
        for weight in weights.iter_mut().rev() {
            weight.gradient = Some(self.allocate("gradients", weight.elements * HALF_BYTES)?);
        }
        Ok(())
    }

    /// The moments appear at a weight's first step, in whatever holes that step's activations left.
    fn step_optimizer(&mut self, model: &mut Model) -> Done {
        for weight in model.weights().filter(|weight| weight.gradient.is_some()) {
            while weight.moments.len() < 2 {
                weight.moments.push(self.allocate("optimizer state", weight.elements * FLOAT_BYTES)?);
            }
            let update = self.allocate("optimizer step", weight.elements * FLOAT_BYTES)?;
            self.free([update])?;
        }
        model.weights().try_for_each(|weight| self.free(weight.gradient.take()))
    }
}
