// Search and "unfold all". Without this script the page still reads, and each row still unfolds.
for (const tools of document.querySelectorAll(".shardsim .tools[hidden]")) {
  const section = tools.closest("section");
  const box = tools.querySelector("input");
  const all = (selector, within = section) => [...within.querySelectorAll(selector)];
  let unfoldedBySearch = [];

  // A word that ends in a digit ends there, so ":1" does not find line 17.
  const pattern = (word) =>
    new RegExp(word.replace(/[^\w]/g, "\\$&") + (/\d$/.test(word) ? "(?!\\d)" : ""), "i");

  const search = () => {
    const words = box.value.split(/\s+/).filter(Boolean).map(pattern);
    const mark = (element, text) => !element.classList.toggle("missed", !words.every((word) => word.test(text)));
    const found = all("[data-find]").filter((row) => {
      const ops = all("[data-op]", row);
      if (!ops.length) return mark(row, row.dataset.find);
      const hits = ops.filter((op) => mark(op, `${row.dataset.find} ${op.dataset.op}`));
      return !row.classList.toggle("missed", !hits.length);
    });
    for (const details of unfoldedBySearch) details.open = false;
    const lines = found.filter((row) => row.matches(".line"));
    const wanted = words.length ? [...all(".part"), ...(lines.length <= 3 ? lines : [])] : [];
    unfoldedBySearch = wanted.filter((details) => !details.open);
    for (const details of unfoldedBySearch) details.open = true;
    section.classList.toggle("searching", words.length > 0);
    tools.querySelector("output").textContent = words.length ? `${found.length} found` : "";
  };

  box.addEventListener("input", search);
  for (const button of all("[data-unfold]")) {
    button.addEventListener("click", () => {
      const open = button.dataset.unfold === "true";
      for (const details of all(open ? "details" : ".rows > details")) details.open = open;
    });
  }
  for (const place of all("[data-query]")) {
    const follow = (event) => {
      event.preventDefault();
      box.value = place.dataset.query;
      search();
      box.focus();
    };
    place.tabIndex = 0;
    place.addEventListener("click", follow);
    place.addEventListener("keydown", (event) => event.key === "Enter" && follow(event));
  }
  tools.hidden = false;
}
