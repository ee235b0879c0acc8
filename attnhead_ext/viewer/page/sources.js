// Where weights come from: a server that computes them, or the largest of each row in this file.
//
// A token is [side, place]. A span is [first, end]. Cells come row by row, and each is the weight
// on `pool` keys, as the mean of `pool` queries. `weighed` takes keys as [place, share], and gives each
// head's sum of weight times share, with the most that a file may have left out of it.

export const sidesOf = (data, head) => data.layers[Number.parseInt(head, 10)].sides;

export class ServerSource {
  isLive = true;

  constructor(data) {
    this.data = data;
  }

  async row(head, query, scope) {
    return { weights: await this.ask("row", { head, query, scope }), rest: 0, least: 0 };
  }

  cells(head, queries, keys, pool) {
    return this.ask("cells", { head, queries, keys, pool });
  }

  async weighed(query, side, keys) {
    return { values: await this.ask("weighed", { query, side, keys }), unknown: {} };
  }

  least() {
    return 0;
  }

  async read(texts, off) {
    this.data = await this.ask("read", { texts, off });
  }

  async ask(question, given) {
    const response = await fetch(`/${question}${location.search}`, {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({ ...given, number: this.data.number }),
    }).catch(() => {
      throw new Error("the server has stopped, or the text is far too long");
    });
    if (response.status === 413) throw new Error("the text is far too long");
    const answer = await response.json().catch(() => ({ error: response.statusText }));
    if (response.status === 409 && answer.data.number > this.data.number) this.data = answer.data;
    if (!response.ok) throw new Error(answer.error);
    return answer;
  }
}

export class FileSource {
  isLive = false;
  decoded = new Map();

  constructor(data) {
    this.data = data;
  }

  // `rest` is what the weights that the file left out add up to, and each is under `least`.
  row(head, query, scope = "head") {
    const sides = `${sidesOf(this.data, head)}`;
    const isInScope = (other) =>
      scope === "all"
        ? `${sidesOf(this.data, other)}` === sides
        : other.split(".")[0] === head.split(".")[0];
    const heads = scope === "head" ? [head] : Object.keys(this.data.largest).filter(isInScope);
    const weights = new Float32Array(this.data.sides[sidesOf(this.data, head)[1]].labels.length);
    let [rest, least] = [0, 0];
    for (const own of heads) {
      const left = this.visitRow(own, query, (key, weight) => {
        weights[key] += weight / heads.length;
      });
      rest += left.rest / heads.length;
      least += left.least / heads.length;
    }
    return { weights, rest, least };
  }

  least(head, query) {
    return this.visitRow(head, query, () => {}).least;
  }

  cells(head, queries, keys, pool) {
    const [down, across] = [queries, keys].map(([first, end]) => Math.ceil((end - first) / pool));
    const cells = new Float32Array(down * across);
    for (let query = queries[0]; query < queries[1]; query++) {
      const row = Math.floor((query - queries[0]) / pool);
      const height = Math.min(pool, queries[1] - queries[0] - row * pool);
      this.visitRow(head, query, (key, weight) => {
        if (key < keys[0] || key >= keys[1]) return;
        cells[row * across + Math.floor((key - keys[0]) / pool)] += weight / height;
      });
    }
    return cells;
  }

  weighed(query, side, keys) {
    const fits = (head) => `${sidesOf(this.data, head)}` === `${query[0]},${side}`;
    const [values, unknown] = [{}, {}];
    for (const head of Object.keys(this.data.largest).filter(fits)) {
      const { weights, rest, least } = this.row(head, query[1]);
      values[head] = keys.reduce((sum, [key, share]) => sum + share * weights[key], 0);
      unknown[head] = Math.min(rest, least * keys.filter(([key]) => !weights[key]).length);
    }
    return { values, unknown };
  }

  // Calls visit(key, weight) for the weights that the file has, and says what it has not.
  visitRow(head, query, visit) {
    const { first, heads } = this.data.whole;
    if (!this.decoded.has(head)) {
      const { weights, keys, rest } = this.data.largest[head];
      this.decoded.set(head, [weights, keys, rest, heads[head] ?? ""].map(atob));
    }
    const [weights, keys, rest, whole] = this.decoded.get(head);
    const twoBytes = (bytes, at) => bytes.charCodeAt(2 * at) + 256 * bytes.charCodeAt(2 * at + 1);
    if (whole && query >= first) {
      const count = this.data.sides[sidesOf(this.data, head)[1]].labels.length;
      // Each is a bfloat16, which is the upper half of a float32.
      const bits = Uint32Array.from(
        { length: count },
        (_, key) => twoBytes(whole, (query - first) * count + key) << 16,
      );
      for (const [key, weight] of new Float32Array(bits.buffer).entries()) visit(key, weight);
      return { rest: 0, least: 0 };
    }
    const weightAt = (levels, at, error = 0) => ((levels.charCodeAt(at) + error) / 255) ** 2;
    const count = weights.length / rest.length;
    for (let at = query * count; at < (query + 1) * count; at++) {
      visit(twoBytes(keys, at), weightAt(weights, at));
    }
    const [sum, smallest] = [
      weightAt(rest, query, 0.5),
      weightAt(weights, (query + 1) * count - 1, 0.5),
    ];
    return {
      rest: weightAt(rest, query),
      least: rest.charCodeAt(query) ? Math.min(sum, smallest) : 0,
    };
  }
}
