// The top of a run's card: what it is, how it stands, the button that ends it, and its error.

import { h } from "./dom.js";
import { ask } from "./store.js";

export class Heading {
  constructor(run, act) {
    this.run = run;
    this.title = h("h2");
    this.detail = h("p", { class: "hint" });
    this.status = h("span", { role: "status", tabindex: -1 });
    this.error = h("pre", { class: "bad", role: "alert" });
    const onclick = () => act(() => ask(`runs/${run.id}/cancel`, ""));
    this.cancel = h("button", { onclick, "aria-label": `Cancel run ${run.number}` }, "Cancel");
    const words = h("div", {}, this.title, this.detail);
    this.elements = [h("div", { class: "heading" }, words, this.status, this.cancel), this.error];
  }

  render(title, detail) {
    const { status, error } = this.run;
    for (const [name, text] of Object.entries({ title, detail, status, error })) {
      if (this[name].textContent !== text) this[name].textContent = text;
    }
    this.status.className = `status ${status}`;
    if (status !== "running" && document.activeElement === this.cancel) this.status.focus();
    this.cancel.hidden = status !== "running";
  }
}
