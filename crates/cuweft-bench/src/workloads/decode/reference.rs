//! The decoder on the host, in f64.

use half::bf16;

use super::{EPSILON, HEAD, Layer, Model, angle};
use crate::program::{Array, Program};

pub(super) fn logits(p: &Program, model: &Model, [token, position]: [usize; 2]) -> Vec<f64> {
    let hidden = model.config.hidden();
    let mut x = widen(&p.contents(model.embeddings)[token * hidden..][..hidden]);
    for layer in &model.layers {
        let mixed = attend(p, layer, &norm(p, layer.attention_norm, &x), position);
        x = zip(&x, &matvec(p, layer.projection, &mixed), |x, y| x + y);
        let h = norm(p, layer.feed_norm, &x);
        let [gate, up] = [layer.gate, layer.up].map(|weights| matvec(p, weights, &h));
        let gated = zip(&gate, &up, |gate, up| up * gate / (1.0 + (-gate).exp()));
        x = zip(&x, &matvec(p, layer.down, &gated), |x, y| x + y);
    }
    matvec(p, model.embeddings, &norm(p, model.final_norm, &x))
}

fn attend(p: &Program, layer: &Layer, h: &[f64], position: usize) -> Vec<f64> {
    let queries = rotate(matvec(p, layer.query, h), position);
    let key = rotate(matvec(p, layer.key, h), position);
    let width = key.len();
    let cache = |past, new| [widen(&p.contents(past)[..position * width]), new].concat();
    let keys = cache(layer.keys, key);
    let values = cache(layer.values, matvec(p, layer.value, h));

    let heads = queries.chunks(HEAD).enumerate().flat_map(|(head, query)| {
        let offset = head / (queries.len() / width) * HEAD;
        let odds = |key: &[f64]| (dot(query, &key[offset..]) / (HEAD as f64).sqrt()).exp();
        let odds: Vec<f64> = keys.chunks(width).map(odds).collect();
        let (total, values) = (odds.iter().sum::<f64>(), &values);
        (offset..offset + HEAD).map(move |column| {
            let terms = values.chunks(width).zip(&odds);
            terms.map(|(row, odds)| row[column] * odds).sum::<f64>() / total
        })
    });
    heads.collect()
}

fn rotate(mut x: Vec<f64>, position: usize) -> Vec<f64> {
    for head in x.chunks_mut(HEAD) {
        let (low, high) = head.split_at_mut(HEAD / 2);
        for (pair, (a, b)) in low.iter_mut().zip(high).enumerate() {
            let (sin, cos) = angle(position, pair).sin_cos();
            (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
        }
    }
    x
}

fn norm(p: &Program, weights: Array, x: &[f64]) -> Vec<f64> {
    let size = (dot(x, x) / x.len() as f64 + f64::from(EPSILON)).sqrt();
    zip(x, &widen(&p.contents(weights)), |x, w| x * w / size)
}

fn matvec(p: &Program, weights: Array, x: &[f64]) -> Vec<f64> {
    let weights = p.contents(weights);
    let rows = weights.chunks(x.len());
    rows.map(|row| dot(&widen(row), x)).collect()
}

fn widen(values: &[bf16]) -> Vec<f64> {
    values.iter().map(|value| value.to_f32().into()).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn zip(a: &[f64], b: &[f64], join: impl Fn(f64, f64) -> f64) -> Vec<f64> {
    a.iter().zip(b).map(|(&a, &b)| join(a, b)).collect()
}
