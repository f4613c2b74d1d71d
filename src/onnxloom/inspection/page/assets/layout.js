
// A layered layout. Boxes come in running order, each with a width, a height and the indexes of the boxes it reads.

const GAP = { x: 22, y: 30, lane: 8 };
// Past this many waypoints in a graph, long edges are drawn straight through the boxes between.
const MOST_WAYPOINTS = 100000;

// Each box goes as low as its readers allow, so that side computations stay next to their use.
function assignRanks(boxes) {
  const height = boxes.map(() => 0);
  for (let index = boxes.length - 1; index >= 0; index--) {
    for (const source of boxes[index].reads) height[source] = Math.max(height[source], height[index] + 1);
  }
  const top = height.reduce((a, b) => Math.max(a, b), 0);
  const ranks = height.map((above) => top - above);
  const last = boxes.at(-1)?.kind === "exit" ? boxes.length - 1 : -1;
  boxes.forEach((box, index) => {
    // A body's ports have ranks of their own.
    if (box.kind !== "entry") ranks[index] += index === last ? 2 : 1;
    else ranks[index] = 0;
    if (box.kind === "output" && box.reads.length) ranks[index] = ranks[box.reads[0]] + 1;
  });
  return ranks;
}

// Items are boxes and waypoints. All the long edges from one box share a lane of waypoints, one in each rank.
function buildRanks(boxes) {
  const ranks = [];
  const add = (item) => ((ranks[item.rank] ??= []).push(item), item);
  const join = (above, below) => (above.below.push(below), below.above.push(above));
  const wanted = assignRanks(boxes);
  const used = new Map([...new Set(wanted)].sort((a, b) => a - b).map((rank, index) => [rank, index]));
  const items = wanted.map((rank) => used.get(rank)).map((rank, index) =>
    add({ rank, width: boxes[index].width, height: boxes[index].height, above: [], below: [], lane: [], x: 0 }));
  const edges = [];
  let waypoints = 0;
  boxes.forEach((box, target) => {
    for (const source of box.reads) {
      const { lane, rank } = items[source];
      const between = items[target].rank - rank - 1;
      for (; lane.length < between && waypoints < MOST_WAYPOINTS; waypoints++) {
        const waypoint = add({ rank: rank + lane.length + 1, width: 0, height: 0, above: [], below: [], x: 0 });
        join(lane.at(-1) ?? items[source], waypoint);
        lane.push(waypoint);
      }
      const passed = Math.min(between, lane.length);
      join(lane[passed - 1] ?? items[source], items[target]);
      edges.push({ source, target, passed });
    }
  });
  return { ranks, items, edges };
}

// Puts a rank's items as near as they can be to the middle of their neighbours on one side, with none overlapping.
function align(rank, side) {
  for (const item of rank) {
    const neighbours = item[side];
    item.wanted = neighbours.length ? neighbours.reduce((sum, other) => sum + other.x, 0) / neighbours.length : item.x;
  }
  rank.sort((a, b) => a.wanted - b.wanted);
  const clusters = [];
  let offset = 0;
  rank.forEach((item, index) => {
    const left = rank[index - 1];
    if (left) offset += (left.width + item.width) / 2 + (left.width || item.width ? GAP.x : GAP.lane);
    item.offset = offset;
    let cluster = { first: index, count: 1, sum: item.wanted - offset };
    while (clusters.length && clusters.at(-1).sum / clusters.at(-1).count > cluster.sum / cluster.count) {
      const { first, count, sum } = clusters.pop();
      cluster = { first, count: count + cluster.count, sum: sum + cluster.sum };
    }
    clusters.push(cluster);
  });
  for (const { first, count, sum } of clusters) {
    for (const item of rank.slice(first, first + count)) item.x = sum / count + item.offset;
  }
}

function edgePath(from, waypoints, to) {
  let [x, y] = [from.x, from.floor];
  let path = `M${x},${from.y + from.height}V${y}`;
  for (const next of [...waypoints, to]) {
    // Edges from either side meet their box apart, so that each can be followed.
    const end = next.x + Math.max(-next.width / 4, Math.min(next.width / 4, (x - next.x) / 4));
    path += `C${x},${(y + next.y) / 2} ${end},${(y + next.y) / 2} ${end},${next.y}`;
    if (next !== to) path += `V${next.floor}`;
    [x, y] = [end, next.floor];
  }
  return path;
}

// Gives the graph's size, the corner of each box, and an SVG path for each edge.
function layOut(boxes) {
  const { ranks, items, edges } = buildRanks(boxes);
  for (const side of ["above", "below", "above", "below", "above", "below", "above"]) {
    for (const rank of side === "above" ? ranks : [...ranks].reverse()) align(rank, side);
  }
  const all = ranks.flat();
  const left = all.reduce((least, item) => Math.min(least, item.x - item.width / 2), Infinity);
  let [width, y] = [0, 0];
  for (const rank of ranks) {
    const floor = y + rank.reduce((tallest, item) => Math.max(tallest, item.height), 0);
    for (const item of rank) {
      Object.assign(item, { x: Math.round(item.x - left), y, floor });
      width = Math.max(width, item.x + item.width / 2);
    }
    y = floor + GAP.y;
  }
  return {
    width,
    height: Math.max(0, y - GAP.y),
    corners: items.map((item) => [item.x - item.width / 2, item.y]),
    edges: edges.map(({ source, target, passed }) =>
      ({ source, target, path: edgePath(items[source], items[source].lane.slice(0, passed), items[target]) })),
  };
}
