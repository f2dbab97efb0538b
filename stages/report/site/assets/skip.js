// Skips to the content. A link to "#main" would replace the fragment that holds a page's state.
"use strict";

document.querySelector(".skip").addEventListener("click", () => {
  document.querySelector("main").focus();
});
