// Says which cell of the heat map is under the pointer. The page is whole without it.
const map = document.getElementById("cells");
if (map) {
  const [rows, spans, key] = ["rows", "spans", "key"].map((name) => JSON.parse(map.dataset[name]));
  const canvas = Object.assign(document.createElement("canvas"), { width: 1, height: 1 });
  const pixel = canvas.getContext("2d", { willReadFrequently: true });
  const index = (share, count) => Math.min(Math.max(Math.floor(share * count), 0), count - 1);
  map.addEventListener("pointermove", (event) => {
    const box = map.getBoundingClientRect();
    const x = index((event.clientX - box.left) / box.width, spans.length);
    const y = index((event.clientY - box.top) / box.height, rows.length);
    pixel.drawImage(map, x, y, 1, 1, 0, 0, 1, 1);
    const [red, green, blue] = pixel.getImageData(0, 0, 1, 1).data;
    const meaning = key.find(([colour]) => parseInt(colour, 16) === (red << 16) + (green << 8) + blue);
    const [first, last] = spans[x].map((step) => step.toLocaleString("en"));
    const steps = first === last ? `step ${first}` : `steps ${first} to ${last}`;
    document.getElementById("cell").textContent = `Worker ${rows[y]}, ${steps}: ${meaning?.[1] ?? ""}`;
  });
}
