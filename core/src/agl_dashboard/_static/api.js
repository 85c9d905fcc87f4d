// Calls the server, with its token if we have been given one.

export const TOKEN = "agl-token";

// An id in a task may have more digits than a number holds. As raw JSON it prints whole.
function exact(key, value, { source } = {}) {
  const isRounded = typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(source);
  return isRounded ? JSON.rawJSON(source) : value;
}

export async function api(path, body) {
  const token = localStorage.getItem(TOKEN);
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  let response, reply;
  try {
    response = await fetch(path, { method: body ? "POST" : "GET", headers, body: body && JSON.stringify(body) });
    reply = JSON.parse(await response.text(), exact);
  } catch (error) {
    throw Object.assign(new Error(error.message), { name: "NoAnswer" });
  }
  if (response.ok) return reply;
  const { status } = response;
  throw Object.assign(new Error(reply.error.message), { status, name: status < 500 ? "Refused" : "NoAnswer" });
}
