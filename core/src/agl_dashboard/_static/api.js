// Calls the server, with its token if we have been given one.

export async function api(path, body) {
  const token = sessionStorage.getItem("agl-token");
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  let response, reply;
  try {
    response = await fetch(path, { method: body ? "POST" : "GET", headers, body: body && JSON.stringify(body) });
    reply = await response.json();
  } catch (error) {
    throw Object.assign(new Error(error.message), { name: "NoAnswer" });
  }
  if (response.ok) return reply;
  const { status } = response;
  throw Object.assign(new Error(reply.error.message), { status, name: status < 500 ? "Refused" : "NoAnswer" });
}
