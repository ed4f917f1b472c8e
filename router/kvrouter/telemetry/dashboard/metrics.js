// Reads Prometheus pages, and works out what happened between two of them.

export function parse(page) {
  const samples = new Map();
  for (const [, series, name, labels = "", value] of page.matchAll(/^(kvrouter_(\w+)(\{.*\})?) (\S+)$/gm)) {
    const pairs = [...labels.matchAll(/(\w+)="((?:[^"\\]|\\.)*)"/g)].map(([, key, text]) => [key, text]);
    samples.set(series, { name, labels: Object.fromEntries(pairs), value: Number(value) });
  }
  return { time: performance.now() / 1000, samples };
}

export class Span {
  constructor(before, after) {
    this.seconds = after.time - before.time;
    this.byName = new Map();
    for (const [series, sample] of after.samples) {
      // A counter that went back has restarted.
      const growth = Math.max(sample.value - (before.samples.get(series)?.value ?? 0), 0);
      if (!this.byName.has(sample.name)) this.byName.set(sample.name, []);
      this.byName.get(sample.name).push({ ...sample, growth });
    }
  }

  series(name, labels = {}) {
    const wanted = Object.entries(labels);
    return (this.byName.get(name) ?? []).filter((each) => wanted.every(([key, text]) => each.labels[key] === text));
  }

  now(name, labels) {
    return this.series(name, labels).reduce((sum, each) => sum + each.value, 0);
  }

  growth(name, labels) {
    return this.series(name, labels).reduce((sum, each) => sum + each.growth, 0);
  }

  // Interpolated within a bucket, as Prometheus does.
  quantile(name, share) {
    const rank = share * this.growth(`${name}_count`);
    const bounds = [...new Set(this.series(`${name}_bucket`).map((each) => each.labels.le))];
    let [low, below] = [0, 0];
    for (const le of rank ? bounds : []) {
      const count = this.growth(`${name}_bucket`, { le });
      if (le === "+Inf") return low;
      if (count >= rank) return low + ((le - low) * (rank - below)) / (count - below);
      [low, below] = [Number(le), count];
    }
    return NaN;
  }
}
