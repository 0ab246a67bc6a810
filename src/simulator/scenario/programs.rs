//! The scenarios that imitate a transformer tensor by tensor.

use super::job::{Done, Job};
use super::parameters::Parameters;
use crate::support::units::MIB;

fn tokens(job: &Job) -> u64 {
    job.parameters.batch * job.parameters.length
}

pub fn steady(job: &mut Job) -> Done {
    let mut model = job.load_model()?;
    (0..job.parameters.steps).try_for_each(|_| job.train(&mut model, tokens(job)))
}

pub fn varying_lengths(job: &mut Job) -> Done {
    let mut model = job.load_model()?;
    (0..job.parameters.steps).try_for_each(|_| {
        let length = job.text_length();
        job.train(&mut model, job.parameters.batch * length)
    })
}

pub fn kv_cache(job: &mut Job) -> Done {
    let Parameters { steps, batch, layers, .. } = job.parameters;
    let model = job.load_model()?;
    let prompt_length = job.text_length();
    job.predict(&model, batch * prompt_length)?;
    let mut cache = vec![None; 2 * layers as usize];
    for length in prompt_length..prompt_length + steps {
        for entry in &mut cache {
            let newest = job.allocate("activations", job.row_bytes(batch))?;
            let longer = job.allocate("key-value cache", job.row_bytes(batch * length))?;
            job.free(entry.replace(longer).into_iter().chain([newest]))?;
        }
    }
    Ok(())
}

pub fn streams(job: &mut Job) -> Done {
    let mut model = job.load_model()?;
    let side_streams = job.parameters.streams - 1;
    for step in 0..job.parameters.steps {
        job.stream = side_streams.min(1);
        let batch = job.allocate("batches", 8 * job.row_bytes(tokens(job)))?;
        job.stream = 0;
        job.program.record_stream(batch, 0)?;
        job.train(&mut model, tokens(job))?;
        job.free([batch])?;
        if step % 4 == 3 {
            job.stream = (step / 4).checked_rem(side_streams).map_or(0, |turn| side_streams - turn);
            job.predict(&model, 8 * tokens(job))?;
        }
    }
    Ok(())
}

pub fn notebook(job: &mut Job) -> Done {
    let Parameters { steps, batch, length, layers, .. } = job.parameters;
    let mut model = job.load_model()?;
    for (first_trained_layer, length) in
        [(layers - 1, length / 2), (0, length / 2), (0, length * 3 / 4), (0, length)]
    {
        model.first_trained_layer = first_trained_layer as usize;
        (0..steps.div_ceil(4)).try_for_each(|_| job.train(&mut model, batch * length.max(1)))?;
        let validation_length = job.text_length();
        job.predict(&model, 2 * batch * validation_length)?;
    }
    Ok(())
}

pub fn experiments(job: &mut Job) -> Done {
    let Parameters { steps, batch, length, width, .. } = job.parameters;
    let mut previous = None;
    for _ in 0..steps {
        job.parameters.width = (width * job.random.u64(4..=8) / 8).max(1);
        let batch = job.random.u64(batch.div_ceil(2)..=batch);
        let mut model = job.load_model()?;
        (0..3).try_for_each(|_| job.train(&mut model, batch * length))?;
        job.allocate("predictions", job.row_bytes(batch * length))?;
        previous.replace(model).map_or(Ok(()), |model| job.drop_model(model))?;
    }
    Ok(())
}

pub fn leak(job: &mut Job) -> Done {
    let mut model = job.load_model()?;
    (0..job.parameters.steps).try_for_each(|_| {
        job.train(&mut model, tokens(job))?;
        job.allocate("kept outputs", job.row_bytes(tokens(job))).map(drop)
    })
}

/// Each result is cut from an idle scratch segment, whose rest is then too small for the next scratch tensor.
pub fn pinned(job: &mut Job) -> Done {
    let mut scratch_bytes = 64 * job.row_bytes(tokens(job));
    for _ in 0..job.parameters.steps {
        let scratch = job.allocate("scratch", scratch_bytes)?;
        job.free([scratch])?;
        let result_bytes = (scratch_bytes / 128).max(MIB);
        // This fits no older segment, and leaves the best fit for the result at the end of the newest.
        let partial = job.allocate("scratch", scratch_bytes.saturating_sub(result_bytes * 3 / 2))?;
        job.allocate("results", result_bytes)?;
        job.free([partial])?;
        scratch_bytes += job.random.u64(0..=result_bytes);
    }
    Ok(())
}
