// Where weights come from: a server that computes them, or the largest of each row in this file.
//
// A token is [side, place]. A span is [first, end]. Cells come row by row, and each is the weight
// on `pool` keys, as the mean of `pool` queries.

export const sidesOf = (data, head) => data.layers[Number.parseInt(head, 10)].sides;

export class ServerSource {
  isLive = true;

  constructor(data) {
    this.data = data;
  }

  async row(head, query) {
    return { weights: await this.ask("row", { head, query }), rest: null };
  }

  cells(head, queries, keys, pool) {
    return this.ask("cells", { head, queries, keys, pool });
  }

  between(query, key) {
    return this.ask("between", { query, key });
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

  row(head, query) {
    const weights = new Float32Array(this.data.sides[sidesOf(this.data, head)[1]].labels.length);
    const rest = this.visitRow(head, query, (key, weight) => {
      weights[key] = weight;
    });
    return { weights, rest };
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

  between(query, key) {
    const fits = (head) => `${sidesOf(this.data, head)}` === `${query[0]},${key[0]}`;
    const heads = Object.keys(this.data.largest).filter(fits);
    return Object.fromEntries(
      heads.map((head) => [head, this.row(head, query[1]).weights[key[1]]]),
    );
  }

  // Calls visit(key, weight) for the weights that the file has, and returns the sum of the others.
  visitRow(head, query, visit) {
    if (!this.decoded.has(head)) {
      const { weights, keys, rest } = this.data.largest[head];
      this.decoded.set(head, [weights, keys, rest].map(atob));
    }
    const [weights, keys, rest] = this.decoded.get(head);
    const weightAt = (levels, at) => (levels.charCodeAt(at) / 255) ** 2;
    const count = weights.length / rest.length;
    for (let at = query * count; at < (query + 1) * count; at++) {
      visit(keys.charCodeAt(2 * at) + 256 * keys.charCodeAt(2 * at + 1), weightAt(weights, at));
    }
    return weightAt(rest, query);
  }
}
