// The entry point of a self-contained page.

const store = new Store();
store.apply(JSON.parse(document.getElementById("gpunb-history").textContent));
new View(store, document.getElementById("gpunb-timeline"));
