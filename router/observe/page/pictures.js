// Pictures for the playground's next message.

/** Calls `take` with the files that are chosen, pasted or dropped. */
function onFiles(take) {
  const panel = $("playground");
  const offer = (event, { files }) => {
    if (!files.length) return;
    event.preventDefault();
    take([...files]);
  };
  $("attach").onclick = () => $("file").click();
  $("file").onchange = (event) => {
    offer(event, $("file"));
    $("file").value = ""; // or choosing the same file again would be no change
  };
  // Cells that were copied from a spreadsheet come with a picture of themselves, and are meant as text.
  panel.onpaste = (event) => (event.clipboardData.types.includes("text/html") && event.clipboardData.getData("text")) || offer(event, event.clipboardData);
  // A file that misses the panel is taken too, since the browser would leave the page to show it.
  document.ondragover = (event) => {
    if (!event.dataTransfer.types.includes("Files") || $("main").hidden) return;
    event.preventDefault();
    panel.classList.add("target");
  };
  document.ondragleave = () => panel.classList.remove("target");
  document.ondrop = (event) => {
    panel.classList.remove("target");
    if (!$("main").hidden) offer(event, event.dataTransfer);
  };
}

async function readPicture(file) {
  try {
    (await createImageBitmap(file)).close();
    const reader = new FileReader();
    await new Promise((resolve, reject) => Object.assign(reader, { onload: resolve, onerror: reject }).readAsDataURL(file));
    return { file, url: reader.result };
  } catch {
    throw new Error(`${file.name} is not a picture that can be read. Use a PNG, JPEG or WebP file.`);
  }
}

let attached = [];

function drawAttached(pictures) {
  if (pictures.length === attached.length && pictures.every((each, index) => each === attached[index])) return;
  attached = [...pictures]; // a data URL may be megabytes long, so they are not drawn again at each poll
  const button = ({ file, url }, value) => h("button", { value, title: "Remove", "aria-label": `Remove ${file.name}` }, h("img", { src: url, alt: "" }));
  show($("pictures"), pictures.map(button));
}
